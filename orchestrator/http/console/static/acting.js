// Asks before an action, and sends it with the version that was on screen when its button was pressed.

import { Problem, Typed, session } from "./api.js";
import { h, render } from "./dom.js";
import { notice } from "./parts.js";

const dialog = document.getElementById("dialog");
const toast = document.getElementById("toast");
let fading;

addEventListener("hashchange", () => dialog.close());

export function button(label, onclick, attributes = {}, scopes = ["operate"]) {
  const may = scopes.some((scope) => session.scopes.includes(scope));
  return h("button", { type: "button", onclick, disabled: !may, title: may ? null : `Your token lacks the scope '${scopes[0]}'.`, ...attributes }, label);
}

/**
 * `fields` have a `label`, and may be `required`, be `json`, or have a `value` or `choices`.
 * `send(values, despiteProgress)` gives what to tell. `onStale(problem)` gives `news` of what has happened since,
 * and `isProgress` if that is no reason to stop.
 */
export function ask({ title, about, fields = {}, verb, send, onStale }) {
  let state = { busy: false };
  const key = Symbol();
  const show = (change) => {
    state = { ...state, ...change };
    const isDead = state.stale && !state.stale.isProgress;
    render(dialog, h("form.stack", { key, onsubmit },
      h("h2", { id: "dialog-title" }, title),
      h("p", about),
      Object.entries(fields).map(([name, field]) => h("label", field.label, input(name, field))),
      h("div", { role: "alert" }, state.error && notice("failed", state.error), state.stale && staleness(state.stale)),
      h("div.row",
        !isDead && h("button.primary", { "aria-disabled": String(state.busy) }, state.stale ? `${verb} anyway` : verb),
        h("button", { type: "button", onclick: () => dialog.close() }, isDead ? "Look again" : "Close"))));
    if (isDead) dialog.querySelector("button").focus();
  };
  async function onsubmit(event) {
    event.preventDefault();
    if (state.busy || (state.stale && !state.stale.isProgress)) return;
    show({ busy: true, error: null });
    try {
      const told = await send(valuesOf(event.target, fields), Boolean(state.stale));
      dialog.close();
      tell(told);
    } catch (error) {
      const isStale = error.status === 412;
      const more = isStale ? await Promise.resolve(onStale?.(error)).catch(() => null) : null;
      show(isStale ? { stale: { message: error.message, ...more } } : { error: explained(error) });
    }
    show({ busy: false });
    dispatchEvent(new Event("acted"));
  }
  show({});
  dialog.showModal();
}

export function tell(text) {
  render(toast, text);
  clearTimeout(fading);
  fading = setTimeout(() => toast.replaceChildren(), 6000);
}

function staleness({ message, lead, news = [], isProgress, offer }) {
  return notice("warning",
    h("strong", lead ?? "This has changed since you saw it, so nothing was done. "),
    news.length ? h("ul", news.map((line) => h("li", line))) : message,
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
    return [name, new Typed(text)];
  }));
}

function explained(error) {
  return error instanceof Problem ? error.message : "The server did not answer. Look at the page again to see whether it was done.";
}
