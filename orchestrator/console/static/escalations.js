// This module lists the open escalations with their reports, and lets an operator resolve one or several.

import { button } from "./dialogs.js";
import { RESOLUTIONS, resolveButtons, resolveMany } from "./actions.js";
import { h } from "./dom.js";
import { block, labels, link, table, definitionList } from "./components.js";
import { capital, counted, dateTime, number, nameWithToken } from "./format.js";

const selected = new Set();

export function escalationList(found, redraw) {
  const select = (ids, isOn) => {
    ids.forEach((id) => (isOn ? selected.add(id) : selected.delete(id)));
    redraw();
  };
  return [bulkActions(found, select), h("div.stack.tight", found.map((each) => entry(each, select)))];
}

function bulkActions(found, select) {
  const chosen = found.filter((each) => selected.has(each.id));
  const act = (action) => resolveMany(action, chosen, (ids) => select(ids, false));
  const shared = Object.keys(RESOLUTIONS).filter((action) => chosen.every((each) => each.report.actions.includes(action)));
  return h("section.card.bulk", { "aria-label": "In bulk" }, h("div.row.apart",
    h("div.row",
      h("input", {
        type: "checkbox", id: "all", checked: chosen.length === found.length, indeterminate: chosen.length > 0 && chosen.length < found.length,
        onchange: ({ target }) => select(found.map((each) => each.id), target.checked),
      }),
      h("label", { for: "all" }, chosen.length ? `${number(chosen.length)} of ${number(found.length)} chosen` : `Choose all ${number(found.length)} on this page`)),
    h("div.row", chosen.length > 0 && shared.map((action) => button(`${capital(action)} ${number(chosen.length)}`, () => act(action))))));
}

function entry({ id, run_id, decision_id, saga, step, at, version, report }, select) {
  const subject = decision_id == null ? [`${capital(report.failed)} `, step, " of ", link("runs", run_id)] : ["Decision ", link("decisions", decision_id)];
  return h("article.card.entry", { key: id, "aria-label": id },
    h("input", { type: "checkbox", checked: selected.has(id), "aria-label": `Choose ${id}`, onchange: ({ target }) => select([id], target.checked) }),
    h("div.stack.tight",
      h("div.row.apart", h("h2", subject), h("span.quiet", saga && `${saga} · `, dateTime(at))),
      h("p.toned.failed", h("strong", report.error.type), report.error.message && `: ${report.error.message}`),
      h("p", report.why, " ", labels(report.labels, "inbox")),
      h("details", h("summary", `Report: ${counted(report.tried.length, "attempt")}, ${counted(report.not_undone.length, "step")} not undone`), reportDetails(report)),
      h("div.row", resolveButtons({ id, version, actions: report.actions, runId: decision_id == null ? run_id : null }))));
}

function reportDetails({ input, item, arguments: given, error, tried, decided, not_undone }) {
  const part = (name, columns, rows) => rows.length > 0 && [h("h3", name), table(columns, rows)];
  return h("div.stack.tight",
    definitionList({ Input: h("span.data", input), Item: item && h("span.data", item), Arguments: given && h("span.data", given) }),
    part("What was tried", {
      When: (each) => dateTime(each.at), "#Attempt": (each) => each.attempt, Worker: (each) => nameWithToken(each.worker, each.via),
      Error: (each) => `${each.error.type}: ${each.error.message}`,
    }, tried),
    part("What was decided", { When: (each) => dateTime(each.at), By: (each) => nameWithToken(each.by ?? "policy", each.via), What: (each) => each.what, Why: (each) => each.reason }, decided),
    part("What is not undone", {
      Step: (each) => each.step, Status: (each) => each.status, Arguments: (each) => each.arguments && h("span.data", each.arguments),
      Result: (each) => each.result && h("span.data", each.result),
      Checkpoints: (each) => Object.entries(each.checkpoints).map(([name, value]) => h("div.data", `${name}: ${value}`)),
      Children: (each) => each.children.map((child) => h("div", link("runs", child))),
    }, not_undone),
    error.traceback && [h("h3", "Traceback"), block(error.traceback)]);
}
