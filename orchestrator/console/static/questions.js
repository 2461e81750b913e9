// This module shows the questions that runs have asked, each with the form that answers it.
//
// A question that closes stays on the page, and says how it ended, until it is dismissed or the page is left.
// Otherwise the next question would move under a pointer that is about to press Yes.

import { answerField, jsonField, jsonOf } from "./answer-fields.js";
import { controls } from "./answer-controls.js";
import { Problem, RawJson, get, post, segment, session } from "./api.js";
import { errorMessage } from "./dialogs.js";
import { h } from "./dom.js";
import { block, link, notice } from "./components.js";
import { dateTime, isObject, json, number, preview } from "./format.js";

const SCOPES = ["signal", "operate"];
const MAX_CLOSED = 20;
const MAX_NAMED = 10;
const MAX_SUBJECT_CHARS = 3000;
const MAX_SUBJECT_ROWS = 20;
const path = (id, rest = "") => `api/v1/questions/${segment(id)}${rest}`;
// A draft has a question and all that has been typed in answer to it. These are by the question's id.
const drafts = new Map();
let onPage = new Set();

addEventListener("hashchange", () => {
  onPage = new Set();
  for (const [id, draft] of drafts) if (!draft.isTouched || !isOpen(draft)) drafts.delete(id);
});

const isOpen = (draft) => draft.question.state === "open";

/** Loads the open questions that match `criteria`, and finds out how those have ended that the page showed before. */
export async function loadQuestions(criteria, signal, isWanted = () => true) {
  const page = await get("api/v1/questions", criteria, signal);
  const found = page.filter(isWanted);
  const gone = [...onPage].filter((draft) => isOpen(draft) && !found.some(({ id }) => id === draft.question.id));
  await Promise.all(gone.map((draft) => reload(draft, signal)));
  signal.throwIfAborted();
  for (const question of found) {
    if (!drafts.has(question.id)) drafts.set(question.id, newDraft(question));
    onPage.add(drafts.get(question.id));
  }
  [...onPage].filter((draft) => !isOpen(draft) && !draft.isTouched).slice(0, -MAX_CLOSED).forEach(dismiss);
  return { next: page.next };
}

/** Returns a card for each question that has been loaded for this page. `runId` is the run that the page is about. */
export const questionCards = (redraw, runId = null) => [...onPage].map((draft) => questionCard(draft, redraw, runId));

function newDraft(question) {
  // If the run has refused an answer and asks again, the form begins with that answer.
  const isSame = ({ question: earlier }) => ["run_id", "step", "question", "subject", "schema"].every((name) => json(earlier[name], Infinity) === json(question[name], Infinity));
  const earlier = question.refusal != null && [...onPage].findLast((each) => !isOpen(each) && each.isTouched && isSame(each));
  if (!earlier) return { question, field: answerField(question.schema), reason: "" };
  dismiss(earlier);
  return { ...earlier, question, isOwn: false, isLate: false, isBusy: false };
}

async function reload(draft, signal) {
  try {
    const found = await get(path(draft.question.id), {}, signal);
    if (found.state !== "open") Object.assign(draft, { question: found, error: null });
  } catch (error) {
    // The run may have been deleted.
    if (error.status !== 404) throw error;
    draft.question = { ...draft.question, state: "withdrawn" };
  }
}

function dismiss(draft) {
  onPage.delete(draft);
  drafts.delete(draft.question.id);
}

function questionCard(draft, redraw, runId) {
  const { id, run_id, saga, step, question, approvers, asked_at, expires_at, refusal } = draft.question;
  return h("article.card.question", { key: id, "aria-label": id, class: isOpen(draft) ? "waiting" : "closed pending" },
    h("div.stack.tight",
      h("h2", question),
      h("div.quiet.byline",
        h("p", "Asked by ", step === saga ? saga : `${step} of ${saga}`, run_id !== runId && [" in run ", link("runs", run_id)], " on ", dateTime(asked_at), "."),
        h("p", approvers ? `${nameList(approvers)} may answer` : "Anyone may answer", expires_at && [" until ", dateTime(expires_at)], "."))),
    subject(draft, redraw),
    refusal != null && notice("warning", h("strong", "The run has refused an earlier answer. "), refusal),
    form(draft, redraw));
}

function nameList(names) {
  const shown = names.length > MAX_NAMED ? [...names.slice(0, MAX_NAMED - 1), `${number(names.length - MAX_NAMED + 1)} others`] : names;
  return `Only ${new Intl.ListFormat("en", { type: "disjunction" }).format(shown)}`;
}

/** Shows what a question is about. Text keeps its lines, and an object with few keys has a row for each. */
function subject(draft, redraw) {
  const value = draft.question.subject;
  if (value == null) return null;
  const textOf = (each) => (typeof each === "string" && each ? each : json(each, Infinity, json(each, Infinity, 0).length > 80 ? 2 : 0));
  const count = isObject(value) ? Object.keys(value).length : 0;
  draft.subjectRows ??= (count > 0 && count <= MAX_SUBJECT_ROWS ? Object.entries(value) : [[null, value]])
    .map(([name, each]) => ({ name, text: textOf(each), isText: typeof each === "string" }));
  const rows = draft.subjectRows;
  const cell = ({ text, isText }) => h("div", { class: isText ? "prose" : "json" },
    draft.isExpanded || text.length <= MAX_SUBJECT_CHARS ? text : `${text.slice(0, MAX_SUBJECT_CHARS)}…`);
  const length = rows.reduce((sum, { text }) => sum + text.length, 0);
  // The box shows only about ten lines until it is expanded, so it is never limited unless there is a button for that.
  const isLarge = length > 600 || rows.reduce((sum, { text }) => sum + text.split("\n", 12).length, 0) > 10;
  const toggle = () => {
    draft.isExpanded = !draft.isExpanded;
    redraw();
  };
  return h("div.stack.tight",
    h("div.subject", { role: "group", "aria-label": "Subject", tabindex: isLarge && 0, class: isLarge && (draft.isExpanded ? "expanded" : "limited") },
      rows[0].name == null ? cell(rows[0]) : h("dl", rows.map((row) => [h("dt", row.name), h("dd", cell(row))]))),
    isLarge && h("button.plain", { onclick: toggle, "aria-expanded": String(Boolean(draft.isExpanded)) },
      draft.isExpanded ? "Show less" : `Show all ${number(length)} characters`));
}

/** Returns the names under which this token may answer, or else the `obstacle` that keeps it from answering. */
function permission({ approvers }) {
  if (!SCOPES.some((scope) => session.scopes.includes(scope))) return { obstacle: "You cannot answer, because your token has neither the scope 'signal' nor 'operate'." };
  if (!approvers || approvers.includes(session.name)) return { names: [session.name] };
  const names = approvers.filter((name) => session.acts_as?.includes(name) ?? true);
  return names.length ? { names } : { obstacle: `You cannot answer, because you are signed in as ${session.name}, who is not one of the approvers.` };
}

function form(draft, redraw) {
  const { names, obstacle } = permission(draft.question);
  const isYesOrNo = draft.field.kind === "boolean" && !draft.field.isNullable;
  const send = (value) => sendAnswer(draft, value, draft.by ?? names[0], redraw);
  const onsubmit = (event) => {
    event.preventDefault();
    // Pressing Enter in the reason must not count as Yes.
    if (!isYesOrNo) send(() => jsonOf(draft.asJson ?? draft.field));
  };
  const touch = () => { draft.isTouched = true; };
  const busy = { "aria-disabled": String(Boolean(draft.isBusy)) };
  const buttons = isYesOrNo
    ? [h("button.primary", { type: "button", onclick: () => send(() => "true"), ...busy }, "Yes"), h("button", { type: "button", onclick: () => send(() => "false"), ...busy }, "No")]
    : [h("button.primary", busy, "Answer"), draft.field.kind !== "json" && jsonSwitch(draft, redraw)];
  return h("form.stack.tight", { onsubmit, oninput: touch, autocomplete: "off" },
    names && h("fieldset.answer", { disabled: !isOpen(draft) },
      !isYesOrNo && answerControls(draft, redraw),
      h("div.fields",
        h("label.field.text", h("span", "Reason", h("span.optional", " optional, kept in the log")), h("input", { value: draft.reason, oninput: ({ target }) => { draft.reason = target.value; } })),
        names[0] !== session.name && h("label.field", h("span", "Answer as"),
          h("select", { value: draft.by ?? names[0], oninput: ({ target }) => { draft.by = target.value; } }, names.map((name) => h("option", { value: name }, name)))))),
    h("div.stack", { role: "alert" }, draft.error && notice("failed", draft.error)),
    h("div.stack", { role: "status" }, !isOpen(draft) && ending(draft, redraw)),
    isOpen(draft) && (obstacle ? notice("warning", obstacle) : h("div.row.buttons", buttons)));
}

function answerControls({ field, asJson, question }, redraw) {
  const schema = (asJson || field.kind === "json") && Object.keys(question.schema).length > 0 &&
    h("details", h("summary", "The answer's JSON Schema"), block(json(question.schema)));
  if (asJson || field.kind !== "object" || field.isOptional) return [h("div.fields", controls(asJson ?? field, redraw)), schema];
  return [field.schema.description && h("p.quiet", field.schema.description), h("div.fields", field.members.map(([, member]) => controls(member, redraw)))];
}

/** Returns the button that swaps the fields for one JSON text, which can hold what they cannot, such as an empty string. */
function jsonSwitch(draft, redraw) {
  const onclick = () => {
    try {
      // JSON that has been edited comes back, unless the fields have changed meanwhile.
      const text = draft.asJson ? null : jsonOf(draft.field) ?? "";
      if (text != null && text !== draft.lastJson?.from) draft.lastJson = { ...jsonField(text), from: text };
      Object.assign(draft, { asJson: text == null ? null : draft.lastJson, error: null });
    } catch (error) {
      draft.error = errorMessage(error);
    }
    redraw();
  };
  return h("button.plain", { type: "button", onclick }, draft.asJson ? "Back to the fields" : "Type JSON instead");
}

async function sendAnswer(draft, value, by, redraw) {
  if (draft.isBusy) return;
  Object.assign(draft, { isBusy: true, isTouched: true, error: null });
  redraw();
  try {
    const text = value();
    if (text === undefined) throw new Problem(0, { detail: "The answer is empty." });
    await post(path(draft.question.id, "/answer"), { value: new RawJson(text), by, reason: draft.reason });
    draft.isOwn = true;
  } catch (error) {
    draft.error = errorMessage(error);
    draft.isLate = error.status === 409;
  }
  // If this fails, the page's next refresh tries again.
  if (draft.isOwn || draft.isLate) await reload(draft).catch(() => null);
  draft.isBusy = false;
  redraw();
  if (!isOpen(draft)) dispatchEvent(new Event("actionsent"));
}

function ending(draft, redraw) {
  const { state, answer } = draft.question;
  const shown = answer && (typeof answer.value === "boolean" ? h("strong", answer.value ? "Yes" : "No") : h("code", preview(answer.value)));
  const said = answer
    ? [h("strong", answer.by), draft.isOwn ? " answered " : " has already answered ", shown, answer.reason ? `: ${answer.reason}` : "."]
    : state === "timed_out" ? "Nobody answered in time." : "This is no longer asked, because its step was cancelled or undone.";
  const onclick = () => {
    dismiss(draft);
    redraw();
  };
  return notice(draft.isOwn ? "completed" : "warning", h("div.row.apart",
    h("p", said, draft.isLate && !draft.isOwn && " Your answer was not used."), h("button.plain", { type: "button", onclick }, "Dismiss")));
}
