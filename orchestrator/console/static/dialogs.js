// This module asks the operator to confirm an action, sends the action, and explains a refusal.

import { Problem, RawJson, session } from "./api.js";
import { h, render } from "./dom.js";
import { notice } from "./components.js";

const dialog = document.getElementById("dialog");
const toast = document.getElementById("toast");
let toastTimer;

addEventListener("hashchange", () => dialog.close());

/** Returns a button that is disabled unless the token has one of `scopes`. */
export function button(label, onclick, attributes = {}, scopes = ["operate"]) {
  const hasScope = scopes.some((scope) => session.scopes.includes(scope));
  return h("button", { type: "button", onclick, disabled: !hasScope, title: hasScope ? null : `Your token lacks the scope '${scopes[0]}'.`, ...attributes }, label);
}

/**
 * Opens a dialog that asks for `fields`, and then sends an action.
 *
 * A field has a `label`, and may be `required`, be `json`, or have a `value` or `choices`.
 * `send(values, despiteProgress)` sends the action, and returns the message to show afterwards.
 * If the version on screen was outdated, `onStale(problem)` returns the `changes` since that version. It also returns
 * `isProgress`, which is true if only tasks have progressed, so that the operator may send the action anyway.
 */
export function confirmAction({ title, about, fields = {}, verb, send, onStale }) {
  let state = { busy: false };
  const key = Symbol();
  const show = (change) => {
    state = { ...state, ...change };
    const cannotProceed = state.stale && !state.stale.isProgress;
    render(dialog, h("form.stack", { key, onsubmit },
      h("h2", { id: "dialog-title" }, title),
      h("p", about),
      Object.entries(fields).map(([name, field]) => h("label", field.label, input(name, field))),
      h("div", { role: "alert" }, state.error && notice("failed", state.error), state.stale && staleNotice(state.stale)),
      h("div.row",
        !cannotProceed && h("button.primary", { "aria-disabled": String(state.busy) }, state.stale ? `${verb} anyway` : verb),
        h("button", { type: "button", onclick: () => dialog.close() }, cannotProceed ? "Look again" : "Close"))));
    if (cannotProceed) dialog.querySelector("button").focus();
  };
  async function onsubmit(event) {
    event.preventDefault();
    if (state.busy || (state.stale && !state.stale.isProgress)) return;
    show({ busy: true, error: null });
    try {
      const message = await send(valuesOf(event.target, fields), Boolean(state.stale));
      dialog.close();
      showToast(message);
    } catch (error) {
      const isStale = error.status === 412;
      const more = isStale ? await Promise.resolve(onStale?.(error)).catch(() => null) : null;
      show(isStale ? { stale: { message: error.message, ...more } } : { error: errorMessage(error) });
    }
    show({ busy: false });
    dispatchEvent(new Event("actionsent"));
  }
  show({});
  dialog.showModal();
}

function showToast(text) {
  render(toast, text);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => toast.replaceChildren(), 6000);
}

function staleNotice({ message, lead, changes = [], isProgress, offer }) {
  return notice("warning",
    h("strong", lead ?? "This has changed since you saw it, so nothing was done. "),
    changes.length ? h("ul", changes.map((line) => h("li", line))) : message,
    isProgress && h("p", offer ?? "Only its tasks have moved, and nobody else has acted. If that is still so, you can go on."));
}

function input(name, { json, required, value, choices, placeholder }) {
  if (choices) return h("select", { name }, choices.map((each) => h("option", { value: each }, each)));
  return h(json ? "textarea" : "input", { name, required, value, placeholder, autocomplete: "off" });
}

function valuesOf(form, fields) {
  return Object.fromEntries([...new FormData(form)].map(([name, text]) => {
    if (!fields[name].json) return [name, text];
    if (!text.trim()) return [name, undefined];
    try {
      JSON.parse(text);
    } catch {
      throw new Problem(0, { detail: `The ${name} is not JSON. Text needs its double quotes, as in "done".` });
    }
    return [name, new RawJson(text)];
  }));
}

export function errorMessage(error) {
  return error instanceof Problem ? error.message : "The server did not answer. Look at the page again to see whether it was done.";
}
