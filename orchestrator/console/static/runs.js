// This page lists runs.

import { get, session } from "./api.js";
import { h } from "./dom.js";
import { badge, code, empty, filters, heading, labels, link, pager, table } from "./components.js";
import { briefSpending } from "./spending.js";
import { secondsBetween, duration, dateTime } from "./format.js";

export const STATUSES = ["running", "compensating", "escalated", "completed", "compensated", "cancelled", "abandoned"];
const AGES = ["15m", "1h", "24h", "7d"];

export const title = () => "Runs";
export const load = ({ values }, signal) =>
  get("console/data/runs", { ...values, since: withTimeZone(values.since), until: withTimeZone(values.until) }, signal);
export const errorView = (refusal, { values }) => [pageHeader(values, []), refusal];

export function view({ runs, has_more }, { values }) {
  return [pageHeader(values, runs), h("div.card", runs.length ? list(runs) : emptyState(values), pager("runs", values, has_more ? runs.at(-1).id : null))];
}

/** Adds the browser's time zone to a time that has none, since the page shows its times in that zone. */
function withTimeZone(text) {
  const [, day, clock = "00:00"] = text?.match(/^(\d{4}-\d\d-\d\d)(?:[T ](\d\d:\d\d(?::\d\d)?))?$/) ?? [];
  return (day && new Date(`${day}T${clock}`).toJSON()) ?? text;
}

function pageHeader(values, runs) {
  const go = (event) => {
    event.preventDefault();
    location.hash = link("runs", event.target.elements.run.value).attributes.href;
  };
  return [
    heading("Runs",
      values.parent && h("span", "Children of ", link("runs", values.parent)),
      h("form.row", { onsubmit: go }, h("input", { name: "run", required: true, placeholder: "A run's id", "aria-label": "A run's id", size: 16 }), h("button", "Open"))),
    h("div.card", filters("runs", values, {
      status: { label: "Status", choices: STATUSES },
      saga: { label: "Saga", hints: [...new Set([...session.sagas, ...runs.map((each) => each.saga)])] },
      label: { label: "Labels", placeholder: "name=value, …" },
      since: { label: "Started since", hints: AGES, placeholder: "2h, or a time" },
      until: { label: "Started until", hints: AGES, placeholder: "2026-03-01 09:30" },
    })),
  ];
}

function list(runs) {
  return table({
    Run: (each) => link("runs", each.id),
    Status: (each) => badge(each.status),
    Saga: (each) => each.saga,
    Started: (each) => dateTime(each.created_at),
    "#Took": (each) => each.ended_at && duration(secondsBetween(each.created_at, each.ended_at)),
    ...(runs.some((each) => Object.keys(each.spent).length) && { "#Spent": briefSpending }),
    Labels: (each) => labels(each.labels),
    Error: (each) => each.error && h("span.quiet", each.error_step && `${each.error_step}: `, each.error),
  }, runs, (each) => ({ key: each.id }));
}

function emptyState(values) {
  if (Object.keys(values).length) return empty("No run matches", "Take a filter away, or widen the time.");
  return empty("No runs yet", "Start one with ", code("orchestrator run APP SAGA"), " or ", code("app.start(saga, input)"), ".");
}
