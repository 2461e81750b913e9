// The step that is chosen in the graph, or a list of those that share a box.

import { h } from "./dom.js";
import { tally } from "./graph.js";
import { badge, block, legend, notice, table, terms } from "./parts.js";
import { counted, number, signed } from "./words.js";

const MAX_ROWS = 30;

/** With none chosen, it is the one that has gone wrong, if any has. */
export function details(steps, chosen, route, choose, redraw) {
  const names = new Set(chosen ?? []);
  const members = chosen ? steps.filter((step) => names.has(step.name)) : steps.filter((step) => step.error).slice(0, 1);
  const frame = (...content) => h("section.card", { id: "step", "aria-label": "Step" }, content);
  if (!members.length) return frame(h("p.quiet", "Choose a step to see its result, its error and its worker."));
  return frame(members.length === 1 ? one(members[0]) : many(members, route, choose, redraw));
}

function one(step) {
  const { error } = step;
  return [
    h("div.row", h("h2", step.name), badge(step.status)),
    terms({
      Worker: signed(step.owner, step.via),
      Attempts: step.attempts,
      Queue: `${step.queue}${step.remote ? ", for an outside agent" : ""}`,
      Items: step.items && legend(step.items),
      Pivot: step.pivot && "From its claim on, the run goes only forward.",
    }),
    step.disputed && notice("warning", "A claim that had been lost gave another result. The events have it."),
    error && notice("failed", h("strong", error.type), `: ${error.message}`),
    error?.traceback && h("details", h("summary", "Traceback"), block(error.traceback)),
    step.result != null && [h("h3", "Result"), block(step.result), artifact(step.result)],
  ];
}

function artifact(result) {
  const hash = result.match(/^{\s*"\$artifact": "([0-9a-f]{64})"/)?.[1];
  return hash && h("a", { href: `api/v1/artifacts/${hash}`, download: `${hash}.json` }, "Download this large result");
}

function many(members, route, choose, redraw) {
  const order = Object.keys(tally(members));
  const search = (route.search ?? "").toLowerCase();
  const found = members
    .filter((step) => `${step.name} ${step.status}`.toLowerCase().includes(search))
    .sort((a, b) => Boolean(b.error) - Boolean(a.error) || order.indexOf(a.status) - order.indexOf(b.status));
  const oninput = ({ target }) => {
    route.search = target.value;
    redraw();
  };
  return [
    h("div.row.apart", h("h2", counted(members.length, "step")), h("input", { type: "search", oninput, placeholder: "Name or status", "aria-label": "Find a step" })),
    table({
      Step: (step) => h("button.plain", { onclick: () => choose([step.name]) }, step.name),
      Status: (step) => badge(step.status),
      Worker: (step) => signed(step.owner, step.via),
      Error: (step) => step.error?.message,
    }, found.slice(0, MAX_ROWS)),
    found.length > MAX_ROWS && h("p.quiet", `${number(found.length - MAX_ROWS)} more. Those in trouble come first; type to find another.`),
  ];
}
