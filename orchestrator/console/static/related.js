// This module shows a run's child runs, and the decisions that the run waits for.
// They have histories of their own, so they are hidden while the page shows the run's past.

import { get, segment } from "./api.js";
import { h } from "./dom.js";
import { pageUrl, badge, card, link, notice, table } from "./components.js";
import { STATUSES } from "./runs.js";
import { hasShares } from "./spending.js";

const MAX_CHILDREN = 10;
// The largest shares of the spending are sought among this many of the latest children.
const MAX_SPENDERS = 200;
const PROBLEM_STATUSES = STATUSES.filter((status) => !["running", "completed"].includes(status));

export async function loadRelated(run, signal) {
  const some = async (status) => (await get("console/data/runs", { parent: run.id, status, limit: MAX_CHILDREN }, signal)).runs;
  const found = run.children ? (await Promise.all([some(PROBLEM_STATUSES), some(["running", "completed"])])).flat() : [];
  const all = hasShares(run.spending) ? (await get("console/data/runs", { parent: run.id, limit: MAX_SPENDERS }, signal)).runs : [];
  // A step may wait for a decision that has not been opened yet.
  const decisions = run.decisions.map((id) => get(`api/v1/decisions/${segment(id)}`, {}, signal).catch(() => null));
  return { allChildren: all, someChildren: found.slice(0, MAX_CHILDREN), awaited: (await Promise.all(decisions)).filter(Boolean) };
}

export function awaitedDecisions(run) {
  return run.awaited?.map(({ id, state, why }) => state === "escalated"
    ? notice("escalated", h("strong", "Decision ", link("decisions", id), " waits for an operator. "), why, " ",
      h("a", { href: pageUrl("inbox", null, { error_type: "Undecided" }) }, "Resolve its escalation"))
    : notice("waiting", "It waits for decision ", link("decisions", id), "."));
}

export function children({ id, children: count, someChildren }) {
  return someChildren?.length > 0 && card("Child runs",
    table({ Run: (each) => link("runs", each.id), Status: (each) => badge(each.status) }, someChildren),
    count > someChildren.length && h("a", { href: pageUrl("runs", null, { parent: id }) }, "Runs with problems come first. See all"));
}
