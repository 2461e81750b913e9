// This page shows what needs attention, the counts of runs, and charts of the last hour.

import { get } from "./api.js";
import { bars, lines } from "./charts.js";
import { h } from "./dom.js";
import { pageUrl, badge, card, code, empty, heading, legend, notice, table } from "./components.js";
import { STATUSES } from "./runs.js";
import { secondsBetween, counted, duration, minute, dateTime, number, second } from "./format.js";

const ENDINGS = ["completed", "compensated", "cancelled", "abandoned"];
const MAX_ALERTS = 8;
const MAX_QUEUES = 8;

export const title = () => "Overview";
export async function load(_, signal) {
  const [now, { questions }] = await Promise.all([get("console/data/overview", {}, signal), get("console/data/inbox", {}, signal)]);
  return { ...now, questions };
}

export function view(now) {
  const alive = ["idle", "busy", "recovered"].reduce((sum, state) => sum + (now.workers[state] ?? 0), 0);
  const openBreakers = now.breakers.filter((each) => each.state !== "closed");
  return [
    heading("Overview", h("a", { href: pageUrl("workers") }, `${counted(alive, "worker")} alive`), h("span.quiet", dateTime(now.at))),
    h("div.stack.tight", alerts(now)),
    !Object.keys(now.runs).length && h("div.card", empty("No runs yet",
      "Start one with ", code("orchestrator run APP SAGA"), ", with ", code("app.start(saga, input)"), " or by ", code("POST /api/v1/runs"), ". It shows here at once.")),
    h("div.tiles", STATUSES.map((status) => tile(status, now.runs[status] ?? 0))),
    h("div.halves", throughput(now), depth(now)),
    h("div.halves", busiest(now.queues), card("Open breakers", openBreakers.length ? breakers(openBreakers) : h("p.quiet", "None. No step is held back by a failing service."))),
  ];
}

function alerts({ alerts: found, escalations, questions }) {
  const others = found.filter((each) => each.check !== "breakers");
  const advice = ({ check, status }) => check === "queues" &&
    [" ", status === "fault" && ["Start one with ", code("orchestrator worker APP"), ". "], h("a", { href: pageUrl("queues") }, "See the queues")];
  return [
    escalations > 0 && notice("escalated", h("strong", `${counted(escalations, "escalation")} ${escalations === 1 ? "waits" : "wait"} for an operator. `), h("a", { href: pageUrl("inbox") }, "See the escalations")),
    questions > 0 && notice("waiting", h("strong", `${counted(questions, "question")} ${questions === 1 ? "waits" : "wait"} for an answer. `), h("a", { href: pageUrl("inbox") }, "See the questions")),
    others.slice(0, MAX_ALERTS).map((each) => notice(each.status, each.detail, advice(each))),
    others.length > MAX_ALERTS && notice("warning", `${number(others.length - MAX_ALERTS)} more. `, code("orchestrator doctor"), " lists them all."),
    !escalations && !questions && !found.length && notice("completed", "Nothing waits for an operator, and no work lacks a worker."),
  ];
}

function tile(status, count) {
  return h("a.card.tile", { class: `${status} ${count ? "" : "none"}`, href: pageUrl("runs", null, { status }) }, h("strong", number(count)), status);
}

function throughput({ flow }) {
  const total = (kind) => flow.reduce((sum, [, counts]) => sum + (counts[kind] ?? 0), 0);
  const points = flow.map(([at, counts]) => ({
    title: `${minute(at)}: ${Object.entries(counts).map(([kind, count]) => `${number(count)} ${kind}`).join(", ")}`,
    values: Object.fromEntries(ENDINGS.map((kind) => [kind, counts[kind] ?? 0])),
  }));
  const totals = Object.fromEntries(ENDINGS.map((kind) => [kind, total(kind)]));
  return card("Runs ended per minute",
    bars("Runs that ended in each minute of the last hour", points, [0, 30, 59].map((index) => minute(flow[index][0]))),
    h("div.row.apart", legend(totals), h("span.legend", `${number(total("started"))} started in this hour`)));
}

function depth({ depth: samples, at }) {
  const span = Math.max(secondsBetween(samples[0][0], at), 60);
  const points = samples.map(([when, ready, running, delayed]) => ({ share: 1 - secondsBetween(when, at) / span, values: { ready, running, delayed } }));
  const ticks = [1, 0.5, 0].map((back) => second(new Date(at) - back * span * 1000));
  return card("Tasks in the queues",
    lines("Tasks that were ready, running and delayed", points, ticks),
    h("div.row.apart", legend(points.at(-1).values), h("span.legend", `sampled since ${minute(samples[0][0])}`)));
}

function busiest(queues) {
  const rows = queues.toSorted((a, b) => b.ready - a.ready || b.running - a.running).slice(0, MAX_QUEUES);
  return card("Deepest queues", !rows.length ? h("p.quiet", "No queue has work.") : table({
    Queue: (each) => [h("a", { href: pageUrl("queues") }, each.name), " ", each.paused && badge("paused")],
    "#Ready": (each) => number(each.ready),
    "#Running": (each) => number(each.running),
    "#Oldest wait": (each) => each.oldest_wait != null && duration(each.oldest_wait),
  }, rows));
}

function breakers(openBreakers) {
  return table({
    Breaker: (each) => each.name,
    State: (each) => h("span.badge.failed", each.state.replace("_", "-")),
    "Next probe": (each) => each.probe_at && dateTime(each.probe_at),
  }, openBreakers);
}
