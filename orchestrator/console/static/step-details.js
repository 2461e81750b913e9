// This module shows the step or call that is chosen, or lists the steps that share the chosen box.

import { h } from "./dom.js";
import { countByStatus } from "./graph.js";
import { badge, block, legend, notice, table, definitionList } from "./components.js";
import { counted, duration, number, nameWithToken } from "./format.js";

const MAX_ROWS = 30;

/** Returns the card for the `chosen` steps or calls. If none is chosen, it shows the one behind the run's error, or the first with an error. */
export function stepDetails(run, chosen, route, { choose, move, redraw }) {
  const steps = [...(run.calls?.details ?? []), ...run.steps];
  const names = new Set(chosen ?? []);
  const failed = steps.filter((step) => step.error);
  const culprit = failed.find((step) => step.status === "escalated") ?? failed.find((step) => step.name === run.error_step) ?? failed[0];
  const members = steps.filter((step) => (chosen ? names.has(step.name) : step === culprit));
  const frame = (...content) => h("section.card", { id: "step", "aria-label": "Step" }, content);
  if (!members.length) return frame(h("p.quiet", run.is_workflow ? "Choose a call to see its arguments, its result and its attempts." : "Choose a step to see its result, its error and its worker."));
  return frame(members.length === 1 ? oneStep(members[0], move) : stepList(members, route, choose, redraw));
}

function oneStep(step, move) {
  const { error } = step;
  return [
    h("div.row", h("h2", step.name), badge(step.status)),
    definitionList({
      Worker: nameWithToken(step.owner, step.via),
      Attempts: step.attempts,
      Queue: `${step.queue}${step.remote ? ", for an external agent" : ""}`,
      Items: step.items && legend(step.items),
      Pivot: step.pivot && "Once this step is claimed, the run can no longer be undone.",
      Undo: step.is_final ? "A commit has made this call final." : step.history && !step.has_undo && "This step has no compensation.",
    }),
    step.disputed && notice("warning", "A worker that had lost its claim returned a different result. See the events."),
    error && notice("failed", h("strong", error.type), `: ${error.message}`),
    error?.traceback && h("details", h("summary", "Traceback"), block(error.traceback)),
    step.arguments != null && [h("h3", "Arguments"), block(step.arguments)],
    step.result != null && [h("h3", "Result"), block(step.result), artifactLink(step.result)],
    step.history?.length > 0 && attempts(step.history, move),
  ];
}

/** Lists the latest attempts of a call, and those of its compensation and its fallback. */
function attempts(history, move) {
  return table({
    Attempt: ({ role, attempt, version }) => h("button.plain", { onclick: () => move(version) }, role === "do" ? number(attempt) : `${role} ${attempt}`),
    Outcome: ({ outcome, error }) => (error ? h("span.toned.failed", error) : outcome ?? "running"),
    "#Took": (each) => duration(each.seconds),
  }, history, (each) => ({ title: each.worker }));
}

function artifactLink(result) {
  const hash = result.match(/^{\s*"\$artifact": "([0-9a-f]{64})"/)?.[1];
  return hash && h("a", { href: `api/v1/artifacts/${hash}`, download: `${hash}.json` }, "Download this large result");
}

function stepList(members, route, choose, redraw) {
  const order = Object.keys(countByStatus(members));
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
      Worker: (step) => nameWithToken(step.owner, step.via),
      Error: (step) => step.error?.message,
    }, found.slice(0, MAX_ROWS)),
    found.length > MAX_ROWS && h("p.quiet", `${number(found.length - MAX_ROWS)} more. Steps with problems come first; type to find another.`),
  ];
}
