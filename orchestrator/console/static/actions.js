// This module has the actions that an operator can take on a run and on its escalations.
//
// Each action is sent with the version that was on screen when its button was pressed.

import { confirmAction, button } from "./dialogs.js";
import { Problem, get, post, query, segment } from "./api.js";
import { pageUrl } from "./components.js";
import { capital, counted, second } from "./format.js";

// These explain each way to resolve an escalation. The server says which of them an escalation allows.
export const RESOLUTIONS = {
  retry: "The task gets a fresh set of attempts, with the same idempotency key.",
  complete: "The task counts as done. For a step, the run continues with the result that you give. For a compensation, you confirm that you have undone the step by hand.",
  skip: "The run continues without the task. If the task is a compensation, the run ends as abandoned.",
  compensate: "The whole run is undone.",
  abandon: "The run ends as it stands. Nothing more is done or undone.",
};
const DECISION_RESOLUTIONS = {
  retry: "The decision opens again.",
  complete: "You decide it.",
  abandon: "The decision ends without a choice.",
};
const MAX_RUNS_EXPLAINED = 8;
const REASON = { label: "Why (kept in the log)", required: true };

const runPath = (id, action) => `api/v1/runs/${segment(id)}/${action}`;
const withDespiteProgress = (path, despite) => path + query({ despite_progress: despite || null });

// Each entry is a button on a run's page. The button is shown while the server lists its name in `allowed_actions`.
const RUN_ACTIONS = {
  signal: {
    scopes: ["signal", "operate"],
    open(run) {
      // With an id, pressing Send again after a network error cannot send the signal twice.
      const id = crypto.getRandomValues(new Uint32Array(3)).join("-");
      confirmRunAction(run, "signals", "The signal was sent.", {
        title: `Send run ${run.id} a signal`, verb: "Send",
        about: "The run keeps the signal until a step waits for it.",
        fields: { name: { label: "Name", required: true, value: run.signals[0] }, payload: { label: "Payload (JSON, optional)", json: true } },
      }, { id });
    },
  },
  cancel: {
    open: (run) => confirmRunAction(run, "cancel", "The run is being undone.", {
      title: `Cancel run ${run.id}`, verb: "Cancel the run",
      about: "Running steps are asked to stop, and every step that has started is undone.",
      fields: { reason: REASON },
    }),
  },
};

/** Returns the buttons for the actions that a run allows now. A run that has ended can also be started again. */
export function runButtons(run) {
  const allowed = Object.entries(RUN_ACTIONS).filter(([name]) => run.allowed_actions.includes(name));
  return [
    allowed.map(([name, { open, scopes }]) => button(capital(name), () => open(run), { key: name }, scopes)),
    run.ended_at && button("Rerun", () => confirmRerun(run), { key: "rerun" }),
  ];
}

/** Opens a dialog that posts its fields, and any `extraFields`, to the run's route `action`. */
function confirmRunAction({ id, version }, action, doneMessage, dialog, extraFields = {}) {
  confirmAction({
    ...dialog,
    onStale: () => changesSince(id, version),
    send: async (values, despite) => {
      await post(withDespiteProgress(runPath(id, action), despite), { ...values, ...extraFields }, version);
      return doneMessage;
    },
  });
}

function confirmRerun({ id, version }) {
  confirmAction({
    title: `Run ${id} again`, verb: "Start",
    about: "This starts a new run with the same input, and does all of its steps again. An id that is taken starts nothing, so two operators cannot do it twice.",
    fields: { id: { label: "The new run's id", required: true, value: `${id.slice(0, 490)}-again` } },
    send: async (values) => {
      const isTaken = await get(`api/v1/runs/${segment(values.id)}`).then(() => true, () => false);
      const started = await post(runPath(id, "rerun"), values, version);
      location.hash = pageUrl("runs", started.id);
      return isTaken ? "This run had been started already, so nothing was done." : "This is the new run.";
    },
  });
}

/** Returns the server's descriptions of what has happened to a run since `version`, apart from its tasks' progress. */
async function changesSince(runId, version) {
  const found = await get(`console/data/runs/${segment(runId)}/changes`, { after: version });
  return { changes: found.map(({ at, description }) => `${second(at)}: ${description}`), isProgress: !found.length };
}

/** Returns a button for each way to resolve an escalation. `runId` is null if the escalation belongs to a decision. */
export function resolveButtons({ id, version, actions, runId }) {
  const result = { label: runId == null ? "Choice (JSON)" : "Result (JSON, optional)", json: true, required: runId == null };
  const resolve = (action) => confirmAction({
    title: `${capital(action)}: ${id}`, verb: capital(action), about: (runId == null && DECISION_RESOLUTIONS[action]) || RESOLUTIONS[action],
    fields: { reason: REASON, ...(action === "complete" && { result }) },
    onStale: runId == null ? null : () => changesSince(runId, version),
    send: async (values, despite) => {
      await post(withDespiteProgress(`api/v1/escalations/${segment(id)}/resolve`, despite), { action, ...values }, version);
      return `Resolved with ${action}.`;
    },
  });
  return actions.map((action) => button(capital(action), () => resolve(action), { key: action }));
}

/** Opens a dialog that resolves the `chosen` escalations, each at the version that was on screen. */
export function resolveMany(action, chosen, onResolved) {
  let unresolved = chosen;
  const noResults = action === "complete" ? " In bulk no result can be given, so each step's will be null." : "";
  confirmAction({
    title: `${capital(action)} ${counted(unresolved.length, "escalation")}`, verb: capital(action),
    about: (noResults ? "Each counts as done, or as undone by hand." : RESOLUTIONS[action]) + noResults,
    fields: { reason: REASON, ...(action === "retry" && { rate: { label: "At a rate (optional)", placeholder: "20/s" } }) },
    send: async ({ reason, rate }, despite) => {
      const versions = Object.fromEntries(unresolved.map(({ id, version }) => [id, version]));
      const body = { action, reason, rate: rate || undefined, ids: unresolved.map(({ id }) => id), versions };
      const { resolved, refused } = await post(withDespiteProgress("api/v1/resolutions", despite), body);
      unresolved = unresolved.filter(({ id }) => !resolved.includes(id));
      onResolved(resolved);
      if (!unresolved.length) return `${counted(chosen.length, "escalation")} resolved with ${action}.`;
      throw Object.assign(new Problem(412), { refused, despite });
    },
    onStale: async ({ refused, despite }) => {
      const some = [...Map.groupBy(unresolved, (each) => each.run_id ?? each.id).values()].slice(0, MAX_RUNS_EXPLAINED);
      const found = await Promise.all(some.map(async ([{ id, run_id, decision_id, version }]) => {
        const { changes, isProgress } = decision_id == null ? await changesSince(run_id, version) : { changes: [] };
        const canRetry = isProgress && !despite;
        return { canRetry, lines: changes.length ? changes.map((line) => `${run_id}, ${line}`) : [`${id}: ${canRetry ? "its run has gone on." : refused[id]}`] };
      }));
      return {
        lead: `${chosen.length - unresolved.length} resolved, and ${unresolved.length} left alone. `,
        changes: found.flatMap(({ lines }) => lines),
        isProgress: found.some(({ canRetry }) => canRetry),
        offer: "You can go on with those whose runs nobody else has acted on.",
      };
    },
  });
}
