// The escalations, each with its report, to answer singly or in bulk.

import { button } from "./acting.js";
import { MEANINGS, resolveButtons, resolveMany } from "./actions.js";
import { get, session } from "./api.js";
import { h } from "./dom.js";
import { address, block, empty, filters, heading, labels, link, pager, table, terms } from "./parts.js";
import { capital, counted, moment, number, signed } from "./words.js";

const PAGE = 100;
const ticked = new Set();

export const title = () => "Inbox";
export const load = ({ values }, signal) => get("api/v1/escalations", { ...values, limit: PAGE }, signal);
export const refused = (refusal, { values }) => [top(values), refusal];

export function view(found, { values }, redraw) {
  const tick = (ids, isOn) => {
    ids.forEach((id) => (isOn ? ticked.add(id) : ticked.delete(id)));
    redraw();
  };
  return [
    top(values),
    found.length ? bulk(found, tick) : h("div.card", nothing(values)),
    h("div.stack.tight", found.map((each) => entry(each, tick))),
    pager("inbox", values, found.next),
  ];
}

function top(values) {
  return [heading("Inbox"), h("div.card", filters("inbox", values, {
    saga: { label: "Saga", hints: session.sagas },
    step: { label: "Step" },
    error_type: { label: "Error type", placeholder: "ConnectionError" },
    label: { label: "Labels", placeholder: "name=value, …" },
  }))];
}

function nothing(values) {
  if (Object.keys(values).length) return empty("No escalation matches", "Take a filter away to see the others.");
  return empty("Nothing waits for a person", "Work comes here when it has run out of options, such as an undo that keeps failing. ",
    h("a", { href: address("runs", null, { status: "compensated" }) }, "See the runs that were undone"), " without your help.");
}

function bulk(found, tick) {
  const chosen = found.filter((each) => ticked.has(each.id));
  const act = (action) => resolveMany(action, chosen, (ids) => tick(ids, false));
  const shared = Object.keys(MEANINGS).filter((action) => chosen.every((each) => each.report.actions.includes(action)));
  return h("section.card.bulk", { "aria-label": "In bulk" }, h("div.row.apart",
    h("div.row",
      h("input", {
        type: "checkbox", id: "all", checked: chosen.length === found.length, indeterminate: chosen.length > 0 && chosen.length < found.length,
        onchange: ({ target }) => tick(found.map((each) => each.id), target.checked),
      }),
      h("label", { for: "all" }, chosen.length ? `${number(chosen.length)} of ${number(found.length)} chosen` : `Choose all ${number(found.length)} on this page`)),
    h("div.row", chosen.length > 0 && shared.map((action) => button(`${capital(action)} ${number(chosen.length)}`, () => act(action))))));
}

function entry({ id, run_id, decision_id, saga, step, at, version, report }, tick) {
  const subject = decision_id == null ? [`${capital(report.failed)} `, step, " of ", link("runs", run_id)] : ["Decision ", link("decisions", decision_id)];
  return h("article.card.entry", { key: id, "aria-label": id },
    h("input", { type: "checkbox", checked: ticked.has(id), "aria-label": `Choose ${id}`, onchange: ({ target }) => tick([id], target.checked) }),
    h("div.stack.tight",
      h("div.row.apart", h("h2", subject), h("span.quiet", saga && `${saga} · `, moment(at))),
      h("p.toned.failed", h("strong", report.error.type), report.error.message && `: ${report.error.message}`),
      h("p", report.why, " ", labels(report.labels, "inbox")),
      h("details", h("summary", `Report: ${counted(report.tried.length, "attempt")}, ${counted(report.not_undone.length, "step")} not undone`), reported(report)),
      h("div.row", resolveButtons({ id, version, actions: report.actions, runId: decision_id == null ? run_id : null }))));
}

function reported({ input, item, error, tried, decided, not_undone }) {
  const part = (name, columns, rows) => rows.length > 0 && [h("h3", name), table(columns, rows)];
  return h("div.stack.tight",
    terms({ Input: h("span.data", input), Item: item && h("span.data", item) }),
    part("What was tried", {
      When: (each) => moment(each.at), "#Attempt": (each) => each.attempt, Worker: (each) => signed(each.worker, each.via),
      Error: (each) => `${each.error.type}: ${each.error.message}`,
    }, tried),
    part("What was decided", { When: (each) => moment(each.at), By: (each) => signed(each.by ?? "policy", each.via), What: (each) => each.what, Why: (each) => each.reason }, decided),
    part("What is not undone", {
      Step: (each) => each.step, Status: (each) => each.status, Result: (each) => each.result && h("span.data", each.result),
      Checkpoints: (each) => Object.entries(each.checkpoints).map(([name, value]) => h("div.data", `${name}: ${value}`)),
      Children: (each) => each.children.map((child) => h("div", link("runs", child))),
    }, not_undone),
    error.traceback && [h("h3", "Traceback"), block(error.traceback)]);
}
