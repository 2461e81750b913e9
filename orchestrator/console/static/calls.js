// This module lists what a run's functions have done, in order: calls of steps, child runs, waits and commits.
// Work that overlapped is drawn side by side, and what a called step has done itself is indented under that call.

import { h } from "./dom.js";
import { strip } from "./graph.js";
import { pageUrl, badge, legend, link } from "./components.js";
import { capital, counted, dateTime, duration, number } from "./format.js";

const SOURCE_PAGES = { run: "runs", fact: "facts", decision: "decisions" };
const WAIT_TITLES = { select: "First of ", first: "First to complete of ", undo: "Undo a scope: ", entity: "Call of an entity: " };

export function calls(run, chosen, route, { choose, move }) {
  const { entries, details, count, total, offset, page_size: pageSize } = run.calls;
  const context = { details: new Map(details.map((each) => [each.name, each])), picked: new Set(chosen), choose, move };
  const { find } = route.values;
  return h("section.card", { "aria-label": "Calls" },
    h("div.row.apart", h("h2", counted(count, "call")), legend(run.calls.items)),
    run.rounds && rounds(run.rounds, move),
    (total > pageSize || find) && [strip(run.calls), navigation(run, route)],
    run.is_workflow && ownFunction(run.steps[0], context),
    entries.length
      ? h("div.viewport", { key: offset, class: !find && offset + entries.length === total && "from-end" }, sequence(find ? entries.map(alone) : nested(entries), context))
      : h("p.quiet", find ? "No call has this text in its name, status or arguments." : "The function has called no step."));
}

const alone = (entry) => ({ ...entry, group: entry.id, inner: [] });

/** Puts each entry under its parent, and returns those whose parent is not on this page. */
function nested(entries) {
  const byId = new Map(entries.map((entry) => [entry.id, { ...entry, inner: [] }]));
  const top = [];
  for (const entry of byId.values()) {
    const parent = byId.get(entry.parent);
    (parent?.inner ?? top).push(parent ? { ...entry, caller: null } : entry);
  }
  return top;
}

function sequence(entries, context) {
  const groups = [...Map.groupBy(entries, (entry) => entry.group)];
  return h("ol.calls", groups.map(([key, members]) =>
    h("li.side-by-side", { key, class: members.length > 1 && "several" },
      members.length > 1 && h("span.visually-hidden", `${number(members.length)} at the same time:`),
      members.map((entry) => h("div", { key: entry.id },
        entry.caller && h("p.milestone", `In ${entry.caller}:`),
        ENTRIES[entry.kind](entry, context),
        entry.inner.length > 0 && sequence(entry.inner, context))))));
}

const ENTRIES = {
  call(entry, context) {
    const step = context.details.get(entry.name);
    const outcome = step.error ? `${step.error.type}: ${step.error.message}` : entry.result;
    return callButton(step, [entry.arguments && `(${entry.arguments})`, outcome && `→ ${outcome}`].filter(Boolean).join(" "), context);
  },
  child: ({ name, saga, status }) => h("div.call", { class: status === "detached" ? "pending" : status },
    h("span", "Child run ", link("runs", name)), h("span.data", saga), h("small", status)),
  wait: (entry) => h("div.call.wait", { class: entry.status === "timed out" ? "warning" : entry.status },
    h("span", waitTitle(entry)), h("small", waitOutcome(entry))),
  commit: ({ version }, { move }) => h("p.milestone.commit",
    h("button.plain", { onclick: () => move(version) }, "Commit"), ". What had completed by then is never undone."),
  publish: ({ name, value, version }, { move }) => h("p.milestone",
    h("button.plain", { onclick: () => move(version) }, "Published"), " ", h("strong", name), " ", h("span.data", value)),
  task: ({ name }) => h("p.milestone", h("strong", capital(name))),
};

function callButton(step, data, { picked, choose }) {
  const caption = [step.status, step.attempts > 1 && `${number(step.attempts)} attempts`, step.is_final && "final", step.pivot && "pivot"];
  return h("button.call", {
    class: step.status, "data-step": step.name, "aria-pressed": String(picked.has(step.name)), onclick: () => choose([step.name]),
  }, h("strong", step.name), h("span.data", data), h("small", caption.filter(Boolean).join(" · ")));
}

function ownFunction(step, { choose }) {
  return h("p", "The function ", h("button.plain", { onclick: () => choose([step.name]) }, step.name), " ", badge(step.status));
}

function waitTitle({ wait, name, sources, more_sources: more, seconds, winner, question }) {
  if (wait === "question") return `Ask: ${question}`;
  if (wait === "sleep") return [`Sleep for ${duration(seconds)}`, !/^sleep \d+$/.test(name) && ` (${name})`];
  const shown = sources.map(([kind, source], index) => {
    const text = Object.hasOwn(SOURCE_PAGES, kind) ? link(SOURCE_PAGES[kind], source) : h("code", source);
    return [index > 0 && ", ", kind !== "call" && `${kind} `, source === winner && sources.length > 1 ? h("strong", text) : text];
  });
  return [WAIT_TITLES[wait] ?? "Wait for ", shown, more > 0 && ` and ${number(more)} more`];
}

function waitOutcome({ wait, status, until, winner, took, answer }) {
  if (status === "waiting") return ["waiting", until && [" until ", dateTime(until)]];
  if (answer) return `${answer.by} answered ${answer.value} after ${duration(took)}`;
  const outcome = winner && (wait === "select" || wait === "first") ? `${winner} came first` : status;
  return took == null ? outcome : `${outcome} after ${duration(took)}`;
}

/** Says which round of a run that has continued as new is shown, and moves to the end of the round before or after. */
function rounds({ number: shown, count, before, after }, move) {
  return h("nav.row.apart", { "aria-label": "Rounds" },
    h("span.quiet", `Round ${number(shown)} of ${number(count)}. Each continue_as_new begins a round.`),
    h("span.row",
      before != null && h("button.plain", { onclick: () => move(before) }, "← Round before"),
      shown < count && h("button.plain", { onclick: () => move(after) }, "Round after →")));
}

function navigation({ id, calls: { offset, total, entries, page_size: size } }, route) {
  const url = (values) => pageUrl("runs", id, { ...route.values, ...values });
  const onsubmit = (event) => {
    event.preventDefault();
    const find = event.target.elements.find.value;
    location.hash = url({ find, offset: find ? 0 : null });
  };
  const hasLater = offset + entries.length < total;
  return h("div.row.apart",
    h("form.row", { role: "search", onsubmit },
      h("input", { name: "find", type: "search", size: 24, value: route.values.find, placeholder: "Name, status or argument", "aria-label": "Find a call" })),
    total > 0 && h("nav.row", { "aria-label": "Pages of calls" },
      offset > 0 && [h("a", { href: url({ offset: 0 }) }, "First"), h("a", { href: url({ offset: Math.max(offset - size, 0) }) }, "Earlier")],
      h("span.quiet", `${number(offset + 1)} to ${number(offset + entries.length)} of ${number(total)}`),
      hasLater && [h("a", { href: url({ offset: offset + size }) }, "Later"), h("a", { href: url({ offset: total - size }) }, "Last")]));
}
