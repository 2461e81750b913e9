// This module has the slider that moves a run's page to any of the run's events.
// The chosen event is kept in the URL, so that a link to it can be shared.

import { h } from "./dom.js";
import { pageUrl } from "./components.js";
import { preciseTime, number } from "./format.js";

// Browsers allow only a few changes of the URL each second.
const URL_DELAY_MS = 150;
// This is the event that the operator has chosen, until the page has loaded it.
let pending = null;
let timer = null;

/** Moves the page to the event `version`, or to the present if `version` is null. */
export function moveTo(route, version, redraw, delay = URL_DELAY_MS) {
  pending = { name: route.name, version };
  redraw();
  clearTimeout(timer);
  timer = setTimeout(() => {
    if (!location.hash.startsWith(pageUrl("runs", route.name))) return;
    history.replaceState(null, "", pageUrl("runs", route.name, { ...route.values, offset: null, at: version }));
    dispatchEvent(new Event("versionchosen"));
  }, delay);
}

export function historySlider(run, route, move) {
  const shown = route.values.at == null ? null : run.version;
  if (pending?.name !== run.id || pending.version === shown) pending = null;
  const at = pending ? pending.version : shown;
  const value = at ?? run.latest;
  const rowOf = (version) => run.events.find((each) => each.first <= version && version <= each.version);
  const event = run.event.version === value ? run.event : rowOf(value);
  const go = (version) => move(version >= run.latest ? null : Math.max(version, 1));
  const caption = `Event ${number(value)} of ${number(run.latest)}${event ? `: ${event.description}` : ""}`;
  const position = (version) => `left:${((version - 1) / Math.max(run.latest - 1, 1)) * 100}%`;
  return h("section.card.history-slider", { class: at != null && "past", "aria-label": "History", "aria-busy": String(pending != null) },
    h("div.row",
      // The buttons pass over the events that share a row, while the arrow keys move by one event.
      h("button", { onclick: () => go((rowOf(value)?.first ?? value) - 1), "aria-label": "The event before" }, "←"),
      h("div.slider-track",
        h("input", {
          type: "range", min: 1, max: run.latest, value, "aria-label": "Event", "aria-valuetext": caption,
          oninput: ({ target }) => go(target.valueAsNumber),
        }),
        h("div.marks", run.marks.map(([version, tone]) => h("i", { class: tone, style: position(version) })))),
      h("button", { onclick: () => go(rowOf(value + 1)?.version ?? value + 1), "aria-label": "The event after" }, "→"),
      h("button", { onclick: () => move(null), class: at != null && "primary", "aria-pressed": String(at == null) }, "Live")),
    h("p", h("strong", { class: at == null ? "toned completed" : "toned warning" }, at == null ? "Now. " : "In the past. "), caption, " ", event && h("span.quiet", preciseTime(event.at))));
}
