// What a person can do to a run and to its escalations.

import { ask, button } from "./acting.js";
import { Problem, get, post, query, segment } from "./api.js";
import { address } from "./parts.js";
import { capital, counted, second } from "./words.js";

export const MEANINGS = {
  retry: "It gets a fresh set of attempts, with the same idempotency key.",
  complete: "It counts as done. A step goes on with the result that you give; for an undo, you attest that it was undone by hand.",
  skip: "The run goes on without it. If it is an undo, the run ends as abandoned.",
  compensate: "The whole run is undone.",
  abandon: "The run ends as it stands. Nothing more is done or undone.",
};
const OF_DECISIONS = {
  retry: "The decision opens again.",
  complete: "You decide it. Give the choice as the result.",
  abandon: "The decision ends without a choice.",
};
const TURNS = {
  EscalationResolved: ({ actor, data }) => `${actor} answered ${data.action}: ${data.reason}`,
  UndoStarted: ({ actor, data }) => (data.outcome === "cancelled" ? `${actor} cancelled it. ${data.reason}` : "Its undo began."),
  SignalReceived: ({ actor, data }) => `${actor} sent the signal ${data.name}.`,
  RunAbandoned: ({ actor }) => `${actor} abandoned it.`,
  RunEnded: ({ data }) => `It ended as ${data.status}.`,
  RunSnapshot: () => "It was compacted.",
};
const REASON = { label: "Why (kept in the log)", required: true };

const runPath = (id, rest) => `api/v1/runs/${segment(id)}/${rest}`;
const leniently = (path, despite) => path + query({ despite_progress: despite || null });

async function newsOf(runId, version) {
  const turns = await get(runPath(runId, "events"), { after: version, type: Object.keys(TURNS), limit: 8 });
  const news = turns.filter((each) => !each.emitted).map((each) => `${second(each.at)}: ${TURNS[each.type](each)}`);
  return { news, isProgress: !news.length && !turns.next };
}

export function runButtons({ id, version, can_cancel, signals, ended_at }) {
  const onStale = () => newsOf(id, version);
  const sending = (rest, told) => async (values, despite) => {
    await post(leniently(runPath(id, rest), despite), values, version);
    return told;
  };
  const cancel = () => ask({
    title: `Cancel run ${id}`, verb: "Cancel the run", onStale,
    about: "Running steps are asked to stop, and every step that has started is undone.",
    fields: { reason: REASON }, send: sending("cancel", "The run is being undone."),
  });
  const signal = (signalId = crypto.getRandomValues(new Uint32Array(3)).join("-")) => ask({
    title: `Send run ${id} a signal`, verb: "Send", onStale,
    about: "It is kept until a step waits for it.",
    fields: { name: { label: "Name", required: true, value: signals[0] }, payload: { label: "Payload (JSON, optional)", json: true } },
    send: (values, despite) => sending("signals", "The signal was sent.")({ ...values, id: signalId }, despite),
  });
  const rerun = () => ask({
    title: `Run ${id} again`, verb: "Start",
    about: "This starts a new run with the same input, and does all of its steps again. An id that is taken starts nothing, so two people cannot do it twice.",
    fields: { id: { label: "The new run's id", required: true, value: `${id.slice(0, 490)}-again` } },
    send: async (values) => {
      const started = await post(runPath(id, "rerun"), values, version);
      location.hash = address("runs", started.id);
      return "This is the new run.";
    },
  });
  return [
    ended_at ? button("Rerun", rerun) : button("Signal", () => signal()),
    can_cancel && button("Cancel", cancel),
  ];
}

/** `runId` is null for a decision's. */
export function resolveButtons({ id, version, actions, runId }) {
  const resolve = (action) => ask({
    title: `${capital(action)}: ${id}`, verb: capital(action), about: (runId == null && OF_DECISIONS[action]) || MEANINGS[action],
    fields: { reason: REASON, ...(action === "complete" && { result: { label: "Result (JSON, optional)", json: true } }) },
    onStale: runId == null ? null : () => newsOf(runId, version),
    send: async (values, despite) => {
      await post(leniently(`api/v1/escalations/${segment(id)}/resolve`, despite), { action, ...values }, version);
      return `Resolved with ${action}.`;
    },
  });
  return actions.map((action) => button(capital(action), () => resolve(action), { key: action }));
}

/** `versions` is a Map of the escalations' ids to the versions on screen. */
export function resolveMany(action, versions, onResolved) {
  ask({
    title: `${capital(action)} ${counted(versions.size, "escalation")}`, verb: capital(action), about: MEANINGS[action],
    fields: { reason: REASON, ...(action === "retry" && { rate: { label: "At a rate (optional)", placeholder: "20/s" } }) },
    send: async ({ reason, rate }) => {
      const body = { action, reason, rate: rate || undefined, ids: [...versions.keys()], versions: Object.fromEntries(versions) };
      const { resolved, refused } = await post("api/v1/resolutions", body);
      resolved.forEach((id) => versions.delete(id));
      onResolved(resolved);
      if (!versions.size) return `${counted(resolved.length, "escalation")} resolved with ${action}.`;
      const reasons = Object.entries(refused).slice(0, 5).map(([id, why]) => `${id}: ${why}`);
      throw new Problem(409, { detail: `${resolved.length} resolved, and ${versions.size} left alone. ${reasons.join(" ")}` });
    },
  });
}
