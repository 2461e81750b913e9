// This module shows what a run and its descendants have spent, against the run's budget.

import { h } from "./dom.js";
import { card, link } from "./components.js";
import { amount, number } from "./format.js";

const MAX_SHARES = 10;
const MAX_IN_LIST = 2;
// A smaller difference between two sums comes from rounding.
const SMALLEST = 1e-7;
const of = (amounts, name) => (Object.hasOwn(amounts, name) ? amounts[name] : null);
// What has a budget comes first, and then the largest sum.
const namesOf = ({ spent, budget }) => [...new Set([...Object.keys(budget), ...Object.keys(spent).sort((a, b) => spent[b] - spent[a])])];
const toneOf = (spent, budget) => (budget == null ? null : spent > budget ? "failed" : spent >= 0.8 * budget ? "warning" : "running");

/** Returns whether a run's descendants have spent anything. */
export const hasShares = ({ spent, own }) => Object.keys(spent).some((name) => spent[name] - (of(own, name) ?? 0) >= SMALLEST);

export function spendingCard(run) {
  const { spent, budget, root } = run.spending;
  const names = namesOf(run.spending);
  return names.length > 0 && card("Spending",
    h("div.totals", names.map((name) => total(name, of(spent, name) ?? 0, of(budget, name)))),
    root != null && h("p.quiet", "This also counts towards a budget higher up in the tree of run ", link("runs", root), "."),
    hasShares(run.spending) && shares(run, names.filter((name) => of(spent, name))));
}

function total(name, spent, budget) {
  const rest = budget != null && (spent > budget ? `${amount(spent - budget)} over the budget` : `${amount(budget - spent)} left`);
  return h("div.total", { key: name, class: budget != null && `budgeted ${toneOf(spent, budget)}` },
    h("div.row.apart", h("span", h("strong", amount(spent)), budget != null && ` of ${amount(budget)}`, ` ${name}`), h("span", { class: spent > budget ? "toned" : "quiet" }, rest)),
    budget != null && h("div.gauge", h("i", { style: `width:${spent >= budget ? 100 : (spent / budget) * 100}%` })));
}

/** Lists what the run has spent itself, and the children that have spent most, each with its own descendants. */
function shares({ spending: { spent, own }, allChildren }, names) {
  const share = (amounts) => (of(amounts, names[0]) ?? 0) / spent[names[0]];
  const children = (allChildren ?? []).filter((each) => Object.keys(each.spent).length).sort((a, b) => share(b.spent) - share(a.spent));
  const rows = [["This run itself", own, {}], ...children.slice(0, MAX_SHARES).map((each) => [link("runs", each.id), each.spent, each.budget])];
  const rest = Object.fromEntries(names.map((name) => [name, rows.reduce((left, [, amounts]) => left - (of(amounts, name) ?? 0), spent[name])]));
  if (hasShares({ spent: rest, own: {} })) rows.push([rows.length > 1 ? "Other child runs" : "Its child runs", rest, {}]);
  return h("div.stack.tight", h("h3", "Shares of ", names[0]), h("ul.shares", rows.filter(([, amounts]) => Object.keys(amounts).length).map(([who, amounts, budget]) =>
    h("li", h("span", who), h("strong", `${number(Math.min(Math.round(share(amounts) * 100), 100))}%`),
      h("small.quiet", names.filter((name) => of(amounts, name) >= SMALLEST).map((name) => inWords(name, amounts, budget)).join(", "))))));
}

const inWords = (name, spent, budget) => `${amount(spent[name])}${of(budget, name) == null ? "" : ` of ${amount(budget[name])}`} ${name}`;

/** Returns the main sums of a run in a list. */
export function briefSpending(run) {
  const names = namesOf(run).filter((name) => of(run.spent, name) != null);
  const line = (name) => inWords(name, run.spent, run.budget);
  const isOver = (name) => toneOf(run.spent[name], of(run.budget, name)) === "failed";
  return names.length > 0 && h("span.amounts", { title: names.map(line).join(", ") },
    names.slice(0, Math.max(names.filter((name) => of(run.budget, name) != null).length, 1)).slice(0, MAX_IN_LIST)
      .map((name) => h("span", { class: isOver(name) && "toned failed" }, line(name))));
}
