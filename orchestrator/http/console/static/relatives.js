// A run's children, and the decisions that it waits for. They have pasts of their own, so they show only live.
import { get, segment } from "./api.js";
import { h } from "./dom.js";
import { address, badge, card, link, notice, table } from "./parts.js";
import { STATUSES } from "./runs.js";

const MAX_CHILDREN = 10;
const TROUBLED = STATUSES.filter((status) => !["running", "completed"].includes(status));

export async function relativesOf(run, signal) {
  const some = async (status) => (await get("console/data/runs", { parent: run.id, status, limit: MAX_CHILDREN }, signal)).runs;
  const found = run.children ? (await Promise.all([some(TROUBLED), some(["running", "completed"])])).flat() : [];
  // A step may wait for one that is yet to be opened.
  const decisions = run.decisions.map((id) => get(`api/v1/decisions/${segment(id)}`, {}, signal).catch(() => null));
  return { someChildren: found.slice(0, MAX_CHILDREN), awaited: (await Promise.all(decisions)).filter(Boolean) };
}

export function awaited(run) {
  return run.awaited?.map(({ id, state, why }) => state === "escalated"
    ? notice("escalated", h("strong", "Decision ", link("decisions", id), " waits for a person. "), why, " ",
      h("a", { href: address("inbox", null, { error_type: "Undecided" }) }, "Answer it in the inbox"))
    : notice("waiting", "It waits for decision ", link("decisions", id), "."));
}

export function children({ id, children: count, someChildren }) {
  return someChildren?.length > 0 && card("Child runs",
    table({ Run: (each) => link("runs", each.id), Status: (each) => badge(each.status) }, someChildren),
    count > someChildren.length && h("a", { href: address("runs", null, { parent: id }) }, "Those in trouble come first. See all"));
}
