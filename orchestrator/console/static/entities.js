// These pages list the entities, and show one entity: its state, its calls and its events.

import { get, post, segment, session } from "./api.js";
import { h } from "./dom.js";
import { button, confirmAction } from "./dialogs.js";
import { pageUrl, badge, block, card, code, empty, entityLink, filters, heading, link, pager, table } from "./components.js";
import { secondsBetween, counted, dateTime, duration, json, number, preciseTime, preview } from "./format.js";

const CALLS = 20;
const EVENTS = 20;

const pathOf = ({ entity, key }) => `entities/${segment(entity)}/${segment(key)}`;

export const all = {
  title: () => "Entities",
  load: ({ values }, signal) => get("api/v1/entities", { ...values, limit: 50 }, signal),
  errorView: (refusal, { values }) => [listHeader(values, []), refusal],
  view: (found, { values }) => [
    listHeader(values, found),
    h("div.card", found.length ? list(found) : emptyState(values), pager("entities", values, found.next)),
  ],
};

export const one = {
  title: ({ name }) => name,
  async load({ name, values }, signal) {
    // Only the key may have colons.
    const [kind, ...rest] = name.split(":");
    const path = pathOf({ entity: kind, key: rest.join(":") });
    const entity = await get(`api/v1/${path}`, { calls: CALLS }, signal);
    const older = values.after == null ? null : await get(`api/v1/${path}/calls`, { after: values.after, limit: CALLS }, signal);
    const last = Math.min(Number(values.until) || entity.version, entity.version);
    const first = Math.max(last - EVENTS, 0);
    const events = last > 0 ? await get(`console/data/${path}/events`, { after: first, limit: last - first }, signal) : [];
    return { entity, earlier: older ?? entity.recent, events: events.toReversed(), first };
  },
  view: ({ entity, earlier, events, first }, { name, values }) => [
    h("div.stack.tight",
      heading(entity.key, sendButton(entity)),
      h("div.row.quiet",
        h("a", { href: pageUrl("entities", null, { entity: entity.entity }) }, entity.entity),
        h("span", entity.version ? `version ${number(entity.version)}` : "has accepted no call"),
        entity.updated_at && h("span", "updated ", dateTime(entity.updated_at)))),
    h("div.halves",
      card("State", entity.state == null ? h("p.quiet", "No call has changed the first state.") : block(json(entity.state))),
      queue(entity)),
    earlier.length > 0 && card("Earlier calls", earlierCalls(earlier),
      pager("entities", values, earlier.length === CALLS && earlier.at(-1).version > 1 ? earlier.at(-1).version : null, name)),
    events.length > 0 && card("Events", eventTable(events), h("nav.row.apart", { "aria-label": "Pages of events" },
      h("span", values.until && h("a", { href: pageUrl("entities", name, { ...values, until: null }) }, "← Newest")),
      first > 0 && h("a", { href: pageUrl("entities", name, { ...values, until: first }) }, "Older →"))),
  ],
};

function listHeader(values, found) {
  const kinds = [...new Set([...session.entities, ...found.map((each) => each.entity)])];
  const open = (event) => {
    event.preventDefault();
    location.hash = pageUrl("entities", `${event.target.elements.kind.value}:${event.target.elements.key.value}`);
  };
  return [
    heading("Entities", kinds.length > 0 && h("form.row", { onsubmit: open },
      h("select", { name: "kind", "aria-label": "The kind to open" }, kinds.map((each) => h("option", { value: each }, each))),
      h("input", { name: "key", required: true, placeholder: "A key", "aria-label": "A key", size: 16 }),
      h("button", "Open"))),
    h("div.card", filters("entities", values, { entity: { label: "Kind", hints: kinds }, prefix: { label: "Key begins with" } })),
  ];
}

function list(found) {
  return table({
    Key: (each) => entityLink(each),
    Kind: (each) => each.entity,
    State: (each) => (each.state == null ? h("span.quiet", "first state") : h("span.data", preview(each.state))),
    "Current call": (each) => each.current != null && link("runs", each.current),
    "#Waiting": (each) => each.waiting > 0 && number(each.waiting),
    Updated: (each) => dateTime(each.updated_at),
  }, found, (each) => ({ key: `${each.entity}:${each.key}` }));
}

function emptyState(values) {
  if (Object.keys(values).length) return empty("No entity matches", "Shorten the prefix, or clear the filters.");
  return empty("No entities yet", "An entity is a state under a key. It is listed once it has accepted a call, as from ",
    code("orchestrator entity send APP ENTITY KEY HANDLER"), ".");
}

function queue({ queue: calls, current, waiting }) {
  if (current == null) return card("Queue", h("p.quiet", "No call is running or waiting."));
  const unlisted = waiting + 1 - calls.length;
  return card("Queue",
    table({
      Run: (each) => link("runs", each.id),
      Handler: (each) => each.handler,
      Status: (each) => badge(each.id === current || each.ended_at ? each.status : "waiting"),
      Accepted: (each) => dateTime(each.accepted_at),
    }, calls, (each) => ({ key: each.id, class: each.id === current && "current" })),
    unlisted > 0 && h("p.quiet", `And ${counted(unlisted, "more call")}.`));
}

function earlierCalls(calls) {
  return table({
    Run: (each) => link("runs", each.id),
    Handler: (each) => each.handler,
    Status: (each) => badge(each.status),
    Accepted: (each) => dateTime(each.accepted_at),
    "#Took": (each) => each.ended_at && duration(secondsBetween(each.accepted_at, each.ended_at)),
    Error: ({ error }) => error && h("span.quiet", `${error.type}: ${error.message.slice(0, 200)}`),
  }, calls, (each) => ({ key: each.id }));
}

function eventTable(events) {
  return table({
    Event: (each) => `${each.version}. ${each.type}`,
    Time: (each) => preciseTime(each.at),
    Run: (each) => each.run != null && link("runs", each.run),
    Status: (each) => each.status && badge(each.status),
    "New state": (each) => each.state != null && h("span.data", each.state),
    By: (each) => each.actor,
  }, events, (each) => ({ key: each.version }));
}

function sendButton(entity) {
  if (!Object.hasOwn(session.handlers, entity.entity)) {
    return h("span.quiet", session.narrowed ? "Your token may call none of its handlers." : "To send a call, serve the application that has this entity.");
  }
  return button("Send a call", () => confirmCall(entity, session.handlers[entity.entity]), {}, ["work", "operate"]);
}

function confirmCall(entity, handlers) {
  // With an id, pressing Send again after a network error cannot queue the call twice.
  const id = `console-${crypto.getRandomValues(new Uint32Array(3)).join("-")}`;
  confirmAction({
    title: `Call ${entity.entity} ${entity.key}`, verb: "Send",
    about: "The call runs after those that are queued. If it fails, the state stays as it was.",
    fields: {
      handler: { label: "Handler", choices: handlers },
      input: { label: "Input (JSON, optional)", json: true },
      delay: { label: "Delay (optional)", placeholder: "2h" },
    },
    send: async ({ handler, input, delay }) => {
      await post(`api/v1/${pathOf(entity)}/calls`, { handler, input, id, delay: delay || undefined });
      return delay ? `Run ${id} joins the queue after ${delay}.` : "The call was queued.";
    },
  });
}
