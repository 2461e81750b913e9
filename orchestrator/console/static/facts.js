// These pages list the facts, and show the history of one fact.

import { get, segment } from "./api.js";
import { h } from "./dom.js";
import { pageUrl, block, card, code, empty, filters, heading, link, pager, table } from "./components.js";
import { preview, json, dateTime, number } from "./format.js";

const PAGE = 20;

export const all = {
  title: () => "Facts",
  load: ({ values }, signal) => get("api/v1/facts", { ...values, limit: 50 }, signal),
  view: (found, { values }) => [
    heading("Facts"),
    h("div.card", filters("facts", values, { prefix: { label: "Key begins with" } })),
    h("div.card", found.length ? list(found) : emptyState(values), pager("facts", values, found.next)),
  ],
};

export const one = {
  title: ({ name }) => name,
  async load({ name, values }, signal) {
    const fact = await get(`api/v1/facts/${segment(name)}`, {}, signal);
    const last = Math.min(Number(values.until) || fact.version, fact.version);
    const older = Math.max(last - PAGE, 0);
    const versions = [];
    // The server ends a page early if its values are large, so several requests may be needed.
    for (let after = older; after != null && after < last; ) {
      const found = await get(`api/v1/fact-history/${segment(name)}`, { after, limit: last - after }, signal);
      versions.unshift(...found.toReversed());
      after = found.next;
    }
    return { fact, versions, older };
  },
  view: ({ fact, versions, older }, { values }) => [
    heading(fact.key, h("span.quiet", `version ${number(fact.version)}`)),
    !fact.version ? h("div.card", empty("Never written", "Check the key, or write it with ", code("orchestrator fact put KEY JSON"), ".")) : [
      card("Value", block(json(fact.value))),
      card("History", history(versions), h("nav.row.apart", { "aria-label": "Pages" },
        h("span", values.until && h("a", { href: pageUrl("facts", fact.key) }, "← Newest")),
        older > 0 && h("a", { href: pageUrl("facts", fact.key, { until: older }) }, "Older →"))),
    ],
  ],
};

function list(found) {
  return table({
    Key: (each) => link("facts", each.key),
    Value: (each) => h("span.data", preview(each.value)),
    "#Version": (each) => number(each.version),
    By: (each) => each.by,
    Written: (each) => dateTime(each.at),
  }, found, (each) => ({ key: each.key }));
}

function history(versions) {
  const value = (text, whole) => (text.includes("… (") ? h("details", h("summary.data", text), block(json(whole))) : h("span.data", text));
  return table({
    Version: (each) => number(each.version),
    Value: (each) => value(preview(each.value), each.value),
    By: (each) => [each.by, each.run_id != null && [" in ", link("runs", each.run_id)]],
    Written: (each) => dateTime(each.at),
  }, versions, (each) => ({ key: each.version }));
}

function emptyState(values) {
  if (Object.keys(values).length) return empty("No key has this prefix", "Shorten it, or clear the filter.");
  return empty("No facts yet", "Facts are values that agents share. Write one with ", code("orchestrator fact put KEY JSON"), " or ", code("PUT /api/v1/facts/KEY"), ".");
}
