// What a person can do to a run and to its escalations.

import { ask, button } from "./acting.js";
import { Problem, get, post, query, segment } from "./api.js";
import { address } from "./parts.js";
import { capital, counted, second, signed } from "./words.js";

export const MEANINGS = {
  retry: "It gets a fresh set of attempts, with the same idempotency key.",
  complete: "It counts as done. A step goes on with the result that you give; for an undo, you attest that it was undone by hand.",
  skip: "The run goes on without it. If it is an undo, the run ends as abandoned.",
  compensate: "The whole run is undone.",
  abandon: "The run ends as it stands. Nothing more is done or undone.",
};
const OF_DECISIONS = {
  retry: "The decision opens again.",
  complete: "You decide it.",
  abandon: "The decision ends without a choice.",
};
const TURNS = {
  EscalationResolved: ({ actor, data }) => `${signed(data.by, actor)} answered ${data.action}: ${data.reason}`,
  UndoStarted: ({ actor, data }) => (data.outcome === "cancelled" ? `${actor} cancelled it. ${data.reason}` : "Its undo began."),
  SignalReceived: ({ actor, data }) => `${actor} sent the signal ${data.name}.`,
  RunAbandoned: ({ actor }) => `${actor} abandoned it.`,
  RunEnded: ({ data }) => `It ended as ${data.status}.`,
  RunSnapshot: () => "It was compacted.",
};
const MAX_TOLD = 8;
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
      const isTaken = await get(`api/v1/runs/${segment(values.id)}`).then(() => true, () => false);
      const started = await post(runPath(id, "rerun"), values, version);
      location.hash = address("runs", started.id);
      return isTaken ? "This run had been started already, so nothing was done." : "This is the new run.";
    },
  });
  return [
    ended_at ? button("Rerun", rerun) : button("Signal", () => signal(), {}, ["signal", "operate"]),
    can_cancel && button("Cancel", cancel),
  ];
}

/** `runId` is null for a decision's. */
export function resolveButtons({ id, version, actions, runId }) {
  const result = { label: runId == null ? "Choice (JSON)" : "Result (JSON, optional)", json: true, required: runId == null };
  const resolve = (action) => ask({
    title: `${capital(action)}: ${id}`, verb: capital(action), about: (runId == null && OF_DECISIONS[action]) || MEANINGS[action],
    fields: { reason: REASON, ...(action === "complete" && { result }) },
    onStale: runId == null ? null : () => newsOf(runId, version),
    send: async (values, despite) => {
      await post(leniently(`api/v1/escalations/${segment(id)}/resolve`, despite), { action, ...values }, version);
      return `Resolved with ${action}.`;
    },
  });
  return actions.map((action) => button(capital(action), () => resolve(action), { key: action }));
}

/** `chosen` are escalations as they were on screen. */
export function resolveMany(action, chosen, onResolved) {
  let left = chosen;
  const noResults = action === "complete" ? " In bulk no result can be given, so each step's will be null." : "";
  ask({
    title: `${capital(action)} ${counted(left.length, "escalation")}`, verb: capital(action),
    about: (noResults ? "Each counts as done, or as undone by hand." : MEANINGS[action]) + noResults,
    fields: { reason: REASON, ...(action === "retry" && { rate: { label: "At a rate (optional)", placeholder: "20/s" } }) },
    send: async ({ reason, rate }, despite) => {
      const versions = Object.fromEntries(left.map(({ id, version }) => [id, version]));
      const body = { action, reason, rate: rate || undefined, ids: left.map(({ id }) => id), versions };
      const { resolved, refused } = await post(leniently("api/v1/resolutions", despite), body);
      left = left.filter(({ id }) => !resolved.includes(id));
      onResolved(resolved);
      if (!left.length) return `${counted(chosen.length, "escalation")} resolved with ${action}.`;
      throw Object.assign(new Problem(412), { refused, despite });
    },
    onStale: async ({ refused, despite }) => {
      const some = [...Map.groupBy(left, (each) => each.run_id ?? each.id).values()].slice(0, MAX_TOLD);
      const found = await Promise.all(some.map(async ([{ id, run_id, decision_id, version }]) => {
        const { news, isProgress } = decision_id == null ? await newsOf(run_id, version) : { news: [] };
        const isHopeful = isProgress && !despite;
        return { isHopeful, lines: news.length ? news.map((line) => `${run_id}, ${line}`) : [`${id}: ${isHopeful ? "its run has gone on." : refused[id]}`] };
      }));
      return {
        lead: `${chosen.length - left.length} resolved, and ${left.length} left alone. `,
        news: found.flatMap(({ lines }) => lines),
        isProgress: found.some(({ isHopeful }) => isHopeful),
        offer: "You can go on with those whose runs nobody else has acted on.",
      };
    },
  });
}
