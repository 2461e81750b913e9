// The slider that moves a run's page to any of its events. The URL has the place, so that it can be shared.

import { h } from "./dom.js";
import { address } from "./parts.js";
import { instant, number } from "./words.js";

// Browsers refuse more than a few changes of the URL a second.
const LEAST_GAP_MS = 150;
let wanted = null;
let timer = null;

/** `version` is null for now. */
export function moveTo(route, version, redraw, delay = LEAST_GAP_MS) {
  wanted = { name: route.name, version };
  redraw();
  clearTimeout(timer);
  timer = setTimeout(() => {
    if (!location.hash.startsWith(address("runs", route.name))) return;
    history.replaceState(null, "", address("runs", route.name, { ...route.values, at: version }));
    dispatchEvent(new Event("moved"));
  }, delay);
}

export function scrubber(run, route, move) {
  const shown = route.values.at == null ? null : run.version;
  if (wanted?.name !== run.id || wanted.version === shown) wanted = null;
  const at = wanted ? wanted.version : shown;
  const value = at ?? run.latest;
  const event = run.events.find((each) => each.version === value);
  const go = (version) => move(version >= run.latest ? null : Math.max(version, 1));
  const words = `Event ${number(value)} of ${number(run.latest)}${event ? `: ${event.type} ${event.step ?? ""}` : ""}`;
  const place = (version) => `left:${((version - 1) / Math.max(run.latest - 1, 1)) * 100}%`;
  return h("section.card.scrubber", { class: at != null && "past", "aria-label": "History", "aria-busy": String(wanted != null) },
    h("div.row",
      h("button", { onclick: () => go(value - 1), "aria-label": "The event before" }, "←"),
      h("div.track",
        h("input", {
          type: "range", min: 1, max: run.latest, value, "aria-label": "Event", "aria-valuetext": words,
          oninput: ({ target }) => go(target.valueAsNumber),
        }),
        h("div.marks", run.marks.map(([version, tone]) => h("i", { class: tone, style: place(version) })))),
      h("button", { onclick: () => go(value + 1), "aria-label": "The event after" }, "→"),
      h("button", { onclick: () => move(null), class: at != null && "primary", "aria-pressed": String(at == null) }, "Live")),
    h("p", h("strong", { class: at == null ? "toned completed" : "toned warning" }, at == null ? "Now. " : "In the past. "), words, " ", event && h("span.quiet", instant(event.at))));
}
