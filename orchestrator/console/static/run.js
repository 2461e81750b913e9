// This page shows one run, now or as of any of its events.

import { resolveButtons, runButtons } from "./actions.js";
import { get, segment, session } from "./api.js";
import { calls } from "./calls.js";
import { h } from "./dom.js";
import { graph } from "./graph.js";
import { pageUrl, badge, block, card, code, entityLink, labels, link, notice, table, definitionList } from "./components.js";
import { loadOutput, outputCards } from "./output.js";
import { loadQuestions, questionCards } from "./questions.js";
import { awaitedDecisions, children, loadRelated } from "./related.js";
import { moveTo, historySlider } from "./history-slider.js";
import { spendingCard } from "./spending.js";
import { stepDetails } from "./step-details.js";
import { timeline } from "./timeline.js";
import { secondsBetween, capital, counted, duration, preview, preciseTime, json, dateTime, number } from "./format.js";

const MAX_QUESTIONS = 10;

export const title = ({ name }) => name;

export async function load({ name, values }, signal, previous) {
  const began = performance.now();
  const { at, offset, find, step } = values;
  // Only a new event can change the page of a run's past, or of a run that has ended and waits for nothing.
  const isSettled = previous?.latest != null && (previous.version < previous.latest || (previous.ended_at != null && !previous.waiting.length));
  const query = { at, offset, find, step, seen: previous?.latest, only_if_changed: isSettled || null };
  let run;
  try {
    run = (await get(`console/data/runs/${segment(name)}`, query, signal)) ?? previous;
  } catch (error) {
    if (error.status !== 503) throw error;
    return { ...(await get(`api/v1/runs/${segment(name)}`, {}, signal)), historyError: error.message };
  }
  const loadMs = previous?.loadMs ?? performance.now() - began;
  const [output, related, questions] = await Promise.all([
    loadOutput(run, at != null, signal, previous?.output),
    at == null && loadRelated(run, signal),
    at == null && loadQuestions({ run: run.id, limit: MAX_QUESTIONS }, signal),
  ]);
  const isOnlyStreaming = run.latest > previous?.latest && run.last_change <= previous.latest;
  return { ...run, ...related, loadMs, output, questions, isOnlyStreaming };
}

// The server holds each request until the run changes, so only a large run needs a long delay between requests.
// Output changes the run all the time, and reaches the page by a request of its own.
export function refreshDelay(run) {
  const delay = Math.max(100, run.loadMs, run.latest / 20);
  return run.historyError ? 5000 : run.isOnlyStreaming ? Math.max(1000, 4 * delay) : delay;
}

export function view(run, route, redraw) {
  if (run.historyError) return withoutHistory(run);
  const isPast = route.values.at != null;
  const chosen = route.chosen ?? (route.values.step == null ? null : [route.values.step]);
  const choose = (names) => {
    const step = names.length === 1 ? names[0] : null;
    const isLoaded = step == null || [...run.steps, ...(run.calls?.details ?? [])].some((each) => each.name === step);
    // The list of calls stays where it is, unless it must move to the chosen call.
    const isPaged = run.calls?.total > run.calls?.page_size;
    const place = isLoaded ? { offset: isPaged ? run.calls.offset : null } : { offset: null, find: null };
    Object.assign(route, { chosen: names, search: "", values: { ...route.values, ...place, step } });
    history.replaceState(null, "", pageUrl("runs", run.id, route.values));
    if (!isLoaded) dispatchEvent(new Event("versionchosen"));
    redraw();
    document.getElementById("step")?.scrollIntoView({ block: "nearest" });
  };
  const move = (version) => moveTo(route, version, redraw);
  const details = stepDetails(run, chosen, route, { choose, move, redraw });
  const listed = run.calls && calls(run, chosen, route, { choose, move });
  return [
    h("div.stack.tight",
      h("div.row.apart",
        h("div.row", h("h1", run.id), h("span", { id: "status" }, badge(run.status))),
        h("div.row", isPast ? h("span.quiet", "Go live to act") : runButtons(run))),
      summary(run)),
    historySlider(run, route, move),
    h("div.stack.tight", run.escalations.map((each) => escalation(each, run, isPast)), run.more_escalations > 0 &&
      notice("escalated", `${number(run.more_escalations)} more are among the open `, h("a", { href: pageUrl("inbox", null, { saga: run.saga }) }, "escalations"), ".")),
    h("div.stack.tight", awaitedDecisions(run)),
    !isPast && h("div.stack", questionCards(redraw, run.id), run.questions.next != null &&
      notice("waiting", "More questions are open in the ", h("a", { href: pageUrl("inbox") }, "inbox"), ".")),
    outputCards(run),
    h("div.run-columns",
      h("div.stack", run.is_workflow ? listed : [graph(run.steps, chosen, choose), details, listed], spendingCard(run)),
      h("div.stack", run.is_workflow && details, explanation(run, move), published(run), children(run), card("Input", block(run.input)), result(run))),
    timeline(run, choose),
    events(run, move),
  ];
}

/** Shows a run whose events cannot be read, for example because its archive file is missing. */
function withoutHistory(run) {
  return [
    h("div.stack.tight", h("div.row", h("h1", run.id), badge(run.status)), summary(run)),
    notice("warning", h("strong", "Its history cannot be read. "), run.historyError),
    card("Steps", table({
      Step: ([name]) => name,
      Status: ([, step]) => badge(step.status),
      Outcome: ([, step]) => step.error?.message ?? h("span.data", preview(step.result)),
    }, Object.entries(run.steps))),
    card("Input", block(json(run.input))),
  ];
}

function summary(run) {
  const took = duration(secondsBetween(run.created_at, run.ended_at ?? run.now ?? Date.now()));
  return h("div.row.quiet",
    h("span", h("a", { href: pageUrl("runs", null, { saga: run.saga }) }, run.saga), ` version ${run.saga_version}`),
    h("span", "started ", dateTime(run.created_at)),
    h("span", run.ended_at ? `took ${took}` : `open for ${took}`),
    run.parent != null && h("span", "child of ", link("runs", run.parent)),
    run.entity && h("span", "a call of ", entityOf(run.entity)),
    run.caller != null && h("span", "from ", link("runs", run.caller)),
    run.children > 0 && h("a", { href: pageUrl("runs", null, { parent: run.id }) }, counted(run.children, "child run")),
    h("span", labels(run.labels)));
}

function entityOf(source) {
  const name = `${source.entity} ${source.key}`;
  return session.narrowed && !session.entities.includes(source.entity) ? name : entityLink(source, name);
}

function published({ published: values, more_published: more }) {
  return values.length > 0 && card("Published values",
    table({ Name: ([name]) => name, Value: ([, value]) => h("span.data", value) }, values),
    more > 0 && h("p.quiet", `${number(more)} more. List them with `, code("orchestrator published RUN"), "."));
}

function result({ is_workflow, status, steps: [own] }) {
  return is_workflow && status === "completed" && own.result != null && card("Result", block(own.result));
}

function escalation({ id, what, why, error, actions }, run, isPast) {
  return notice("escalated", h("div.row.apart", { key: id },
    h("p", h("strong", `${capital(what)} waits for an operator. `), why, error && h("span.toned.failed", ` ${error}`)),
    !isPast && h("div.row", resolveButtons({ id, actions, version: run.version, runId: run.id }))));
}

function explanation(run, move) {
  const own = `run:${run.id}`;
  const waiting = run.waiting.length || !run.waiting_for ? run.waiting : [`It waits for ${run.waiting_for}.`];
  const spent = Object.entries(run.seconds).map(([kind, seconds]) => `${duration(seconds)} ${kind}`);
  return card("Why it has this status",
    h("div.stack.tight", waiting.map((line) => notice("waiting", line))),
    h("ol.story", run.causes.map(({ at, stream, version, text }) => h("li", h("p", text),
      h("span.quiet", preciseTime(at), " "),
      stream === own && h("button.plain", { onclick: () => move(version) }, `event ${number(version)}`)))),
    definitionList({ "Critical path": spent.join(", ") }));
}

function events(run, move) {
  const rowAttributes = ({ first, version }) => ({ key: first, class: first > run.version ? "future" : version >= run.version ? "current" : null });
  return card(`Events ${number(run.events[0].first)} to ${number(run.events.at(-1).version)} of ${number(run.latest)}`, table({
    Event: (each) => h("button.plain", { onclick: () => move(each.version) }, h("time", `${each.first < each.version ? `${each.first}–` : ""}${each.version}. ${each.type}`)),
    Time: (each) => preciseTime(each.at),
    "What happened": (each) => h("span", each.description),
    By: (each) => h("span", each.actor),
    Data: (each) => each.data && h("span.data", each.data),
  }, run.events.toReversed(), rowAttributes));
}
