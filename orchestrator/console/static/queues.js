// This page lists the queues, and lets an operator pause and resume them.

import { confirmAction, button } from "./dialogs.js";
import { get, post, segment } from "./api.js";
import { h } from "./dom.js";
import { badge, code, empty, heading, pager, table } from "./components.js";
import { capital, duration, number } from "./format.js";

export const title = () => "Queues";
export const load = ({ values }, signal) => get("api/v1/queues", { after: values.after, limit: 500 }, signal);

export function view(found, { values }) {
  return [heading("Queues"), h("div.card", found.length ? list(found) : emptyState(), pager("queues", values, found.next))];
}

function list(rows) {
  const deepest = Math.max(...rows.map((each) => each.ready), 1);
  return table({
    Queue: (each) => each.name,
    State: (each) => badge(each.paused ? "paused" : "active"),
    "#Ready": (each) => [number(each.ready), each.ready > 0 && h("span.meter.ready", { style: `width:${(100 * each.ready) / deepest}%` })],
    "#Running": (each) => number(each.running),
    "#Delayed": (each) => number(each.delayed),
    "#Oldest wait": (each) => each.oldest_wait != null && duration(each.oldest_wait),
    "#Claims a second": (each) => number(each.rate),
    "#Time left": (each) => each.ready > 0 && (each.time_left == null ? "not moving" : duration(each.time_left)),
    Limits: (each) => limits(each).map((text) => h("span.chip", text)),
    " ": toggle,
  }, rows, (each) => ({ key: each.name }));
}

function limits({ concurrency, per_key, rate_limit, max_depth, policy, steal }) {
  return [
    concurrency && `${number(concurrency)} at once`,
    per_key && `${number(per_key)} a key`,
    rate_limit && (rate_limit >= 1 ? `${number(rate_limit)} a second` : `one every ${duration(1 / rate_limit)}`),
    max_depth && `${number(max_depth)} deep`,
    policy === "round_robin" && "round robin",
    !steal && "no stealing",
  ].filter(Boolean);
}

function toggle({ name, paused, version }) {
  const verb = paused ? "resume" : "pause";
  return button(capital(verb), () => confirmAction({
    title: `${capital(verb)} queue ${name}`,
    verb: capital(verb),
    about: paused ? "Workers claim from it again at once." : "Nobody claims from it until it is resumed. Running tasks finish, and new ones wait.",
    send: async () => {
      await post(`api/v1/queues/${segment(name)}/${verb}`, {}, version);
      return `Queue ${name} is ${verb}d.`;
    },
  }), { "aria-label": `${capital(verb)} ${name}` });
}

function emptyState() {
  return empty("No queue has work or settings", "A queue shows here with its first task. Create one with ", code("POST /api/v1/tasks"), ", or serve your sagas with ", code("orchestrator serve APP"), ".");
}
