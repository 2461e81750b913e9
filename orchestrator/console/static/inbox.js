// This page shows what waits for a person: the open questions, beside the open escalations.

import { get, session } from "./api.js";
import { h } from "./dom.js";
import { pageUrl, code, empty, filters, heading, pager } from "./components.js";
import { escalationList } from "./escalations.js";
import { loadQuestions, questionCards } from "./questions.js";

const ESCALATIONS_PER_PAGE = 100;
const QUESTIONS_PER_PAGE = 25;

export const title = () => "Inbox";
export const errorView = (refusal, { values }) => [pageHeader(values), refusal];

export async function load({ values: { after_question, ...values } }, signal) {
  const { saga, label, step, error_type } = values;
  const criteria = { saga, label, after: after_question, limit: QUESTIONS_PER_PAGE };
  const [escalations, questions] = await Promise.all([
    get("api/v1/escalations", { ...values, limit: ESCALATIONS_PER_PAGE }, signal),
    // A question has no error.
    error_type ? {} : loadQuestions(criteria, signal, (each) => !step || each.step === step),
  ]);
  return { escalations, questions };
}

export function view({ escalations, questions }, { values }, redraw) {
  const cards = questionCards(redraw);
  const section = (name, content, pages) => (content || pages) && h("section.stack.tight", { "aria-label": name }, h("h2.section-title", name), content, pages);
  const sections = [
    section("Questions", cards.length > 0 && h("div.stack", cards), pager("inbox", values, questions.next, null, "after_question")),
    section("Escalations", escalations.length > 0 && escalationList(escalations, redraw), pager("inbox", values, escalations.next)),
  ];
  return [pageHeader(values), sections.some(Boolean) ? h("div.halves.inbox", sections) : h("div.card", emptyState(values))];
}

function pageHeader(values) {
  return [heading("Inbox"), h("div.card", filters("inbox", { ...values, ...(values.after_question && { after_question: null }) }, {
    saga: { label: "Saga", hints: session.sagas },
    step: { label: "Step" },
    error_type: { label: "Error type", placeholder: "ConnectionError" },
    label: { label: "Labels", placeholder: "name=value, …" },
  }))];
}

function emptyState(values) {
  if (Object.keys(values).length) return empty("No question or escalation matches", "Take a filter away to see the others.");
  return empty("Nothing waits for an operator", "A question appears here when a run asks one with ", code("ctx.ask"),
    ". So does a problem that the engine cannot resolve, such as a compensation that keeps failing. ",
    h("a", { href: pageUrl("runs", null, { status: "compensated" }) }, "See the runs that were undone"), " without your help.");
}
