// This page lists workers and external agents, with their backlogs and the tasks that they have stolen.

import { get } from "./api.js";
import { h } from "./dom.js";
import { badge, code, empty, heading, legend, pager, table } from "./components.js";
import { dateTime, number, nameWithToken } from "./format.js";

const ORDER = ["busy", "idle", "recovered", "starting", "draining", "dead", "stopped"];

export const title = () => "Workers";
export const load = ({ values }, signal) => get("api/v1/workers", { after: values.after, limit: 500 }, signal);

export function view(found, { values }) {
  const rows = found.toSorted((a, b) => (ORDER.indexOf(a.state) > 4) - (ORDER.indexOf(b.state) > 4));
  const states = Map.groupBy(found, (each) => each.state);
  const counts = Object.fromEntries(ORDER.filter((state) => states.has(state)).map((state) => [state, states.get(state).length]));
  return [
    heading("Workers", legend(counts)),
    h("div.card", rows.length ? list(rows) : emptyState(), pager("workers", values, found.next)),
  ];
}

function list(rows) {
  const longest = Math.max(...rows.map((each) => each.backlog), 1);
  return table({
    Worker: (each) => nameWithToken(each.name, each.via),
    State: (each) => badge(each.state),
    Kind: (each) => (each.kind === "agent" ? "external agent" : `process ${each.pid} on ${each.host}`),
    "#Running": (each) => `${number(each.running)} of ${number(each.concurrency)}`,
    "#Backlog": (each) => [number(each.backlog), each.backlog > 0 && h("span.meter.ready", { style: `width:${(100 * each.backlog) / longest}%` })],
    "#Steals": (each) => number(each.steals),
    Queues: (each) => each.queues?.join(", ") ?? "all",
    Tags: (each) => each.tags.map((tag) => h("span.chip", tag)),
    "Last seen": (each) => dateTime(each.seen_at),
  }, rows);
}

function emptyState() {
  return empty("No worker in the last hour", "Start one with ", code("orchestrator worker APP"), ". An external agent shows here from its first ", code("POST /api/v1/claims"), ".");
}
