// These pages list votes, consensus rounds and auctions, and show the ballots or bids of one decision.

import { confirmAction, button } from "./dialogs.js";
import { get, post, segment, session } from "./api.js";
import { h } from "./dom.js";
import { pageUrl, badge, block, card, code, empty, filters, heading, link, notice, pager, table, definitionList } from "./components.js";
import { counted, preview, json, dateTime, number, nameWithToken } from "./format.js";

const path = (id, rest = "") => `api/v1/decisions/${segment(id)}${rest}`;
const choice = (value) => value != null && code(preview(value));

export const all = {
  title: () => "Decisions",
  load: ({ values }, signal) => get("api/v1/decisions", { ...values, limit: 50 }, signal),
  view: (found, { values }) => [
    heading("Decisions"),
    h("div.card", filters("decisions", values, {
      prefix: { label: "Id begins with" },
      state: { label: "State", choices: ["open", "decided", "escalated", "withdrawn"] },
      kind: { label: "Kind", choices: ["vote", "consensus", "auction"] },
    })),
    h("div.card", found.length ? list(found) : emptyState(values), pager("decisions", values, found.next)),
  ],
};

export const one = {
  title: ({ name }) => name,
  load: ({ name }, signal) => Promise.all([get(path(name), {}, signal), get(path(name, "/explanation"), {}, signal)]),
  view: ([decision, remarks]) => [
    h("div.row.apart", h("div.row", h("h1", decision.id), badge(decision.state)), decision.authorities.length > 0 && decision.state !== "withdrawn" && override(decision)),
    decision.state === "escalated" && notice("escalated", decision.why, " ", h("a", { href: pageUrl("inbox", null, { error_type: "Undecided" }) }, "Resolve its escalation")),
    h("div.run-columns",
      h("div.stack", summary(decision), decision.kind === "auction" ? bids(decision) : ballots(decision)),
      card("What was said", h("ol.story", remarks.map(({ at, by, via, what, reason }) =>
        h("li", h("p", by && [h("strong", nameWithToken(by, via)), " "], what), reason && h("p.quiet", reason), h("span.quiet", dateTime(at))))))),
  ],
};

function list(found) {
  return table({
    Decision: (each) => link("decisions", each.id),
    State: (each) => badge(each.state),
    Kind: (each) => each.kind,
    Choice: (each) => choice(each.choice),
    "#Received": (each) => (each.kind === "auction" ? counted(each.bids.length, "bid") : counted(each.ballots.length, "ballot")),
    "Closes or closed": (each) => dateTime(each.deadline ?? each.closed_at),
  }, found, (each) => ({ key: each.id }));
}

function emptyState(values) {
  if (Object.keys(values).length) return empty("No decision matches", "Take a filter away to see the others.");
  return empty("No decisions yet", "Open one with ", code("app.decisions.vote(…)"), " or ", code("orchestrator decision vote ID"), ".");
}

function summary(decision) {
  return card(`The ${decision.kind}`, definitionList({
    Choice: decision.choice != null && [choice(decision.choice), ` by ${decision.how.replace("_", "-")}`],
    Why: decision.why,
    Opened: dateTime(decision.opened_at),
    Closes: decision.deadline && dateTime(decision.deadline),
    Closed: decision.closed_at && dateTime(decision.closed_at),
    Choices: decision.choices.length > 0 && decision.choices.map((each) => [choice(each), " "]),
    Proposals: decision.proposals.length > 0 && decision.proposals.map((each) => [choice(each), " "]),
    Requires: Object.keys(decision.require).length > 0 && choice(decision.require),
    Authorities: decision.authorities.join(", "),
    "Opened by run": decision.run_id && link("runs", decision.run_id),
    "Winner's task": decision.task_id && link("runs", decision.task_id),
  }), decision.subject != null && [h("h3", "Subject"), block(json(decision.subject))]);
}

function ballots({ ballots: cast, parties, term, state }) {
  const voted = new Set(cast.filter((each) => each.term === term).map((each) => each.voter));
  const silent = Object.keys(parties).filter((name) => !voted.has(name));
  return card("Ballots", cast.length > 0 && table({
    Voter: (each) => nameWithToken(each.voter, each.via),
    Choice: (each) => [choice(each.choice), each.proposal != null && [" for ", choice(each.proposal)]],
    "#Weight": (each) => (Object.hasOwn(parties, each.voter) ? String(parties[each.voter]) : "tie-breaker"),
    "#Term": (each) => each.term,
    Reason: (each) => each.reason,
  }, cast), silent.length > 0 && h("p.quiet", `${state === "open" ? "Yet to vote" : "Did not vote"}: ${silent.join(", ")}`));
}

function bids({ bids: made }) {
  return card("Bids", !made.length ? h("p.quiet", "Nobody has bid.") : table({
    Bidder: (each) => nameWithToken(each.bidder, each.via),
    "#Cost": (each) => (each.cost == null ? "sealed" : json(each.cost)),
    Offers: (each) => each.offers && Object.keys(each.offers).length > 0 && choice(each.offers),
    Qualifies: (each) => each.qualifies != null && (each.qualifies ? "yes" : "no"),
    "#Round": (each) => number(each.term),
    Reason: (each) => each.reason,
  }, made));
}

function override({ id, version, authorities }) {
  const names = authorities.includes(session.name) ? [session.name] : authorities.filter((each) => session.acts_as?.includes(each) ?? true);
  const ifNotAuthority = !names.length && { disabled: true, title: "Your token cannot act as any of its authorities." };
  return button("Override", () => confirmAction({
    title: `Override ${id}`,
    verb: "Override",
    about: "An authority's choice stands in place of the outcome, unless a step has read that already.",
    fields: {
      by: { label: "As", choices: names },
      choice: { label: "Choice (JSON)", json: true, required: true },
      reason: { label: "Why (kept in the log)", required: true },
    },
    send: (values) => post(path(id, "/override"), values, version).then(() => "The decision is overridden."),
  }), { ...ifNotAuthority });
}
