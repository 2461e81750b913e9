// Shows the page that the URL names, and keeps it fresh while it is in sight.
//
// A page has a `title(route)`, `load(route, signal, previous)` and `view(data, route, redraw)`.

import { Problem, get, post, session } from "./api.js";
import * as decisions from "./decisions.js";
import { h, render, visible } from "./dom.js";
import * as facts from "./facts.js";
import * as inbox from "./inbox.js";
import * as overview from "./overview.js";
import { address, empty } from "./parts.js";
import * as queues from "./queues.js";
import * as run from "./run.js";
import * as runs from "./runs.js";
import { capital } from "./words.js";
import * as workers from "./workers.js";

const LISTS = { overview, runs, inbox, workers, queues, decisions: decisions.all, facts: facts.all };
const DETAILS = { runs: run, decisions: decisions.one, facts: facts.one };
const OF_THE_WHOLE_SYSTEM = ["overview", "workers", "facts"];
const REFRESH_MS = 2000;
const [header, main, trouble] = ["header", "main", "trouble"].map((id) => document.getElementById(id));
let visit = null;
let shown = null;

function sections() {
  return Object.keys(LISTS).filter((name) => !(session.narrowed && OF_THE_WHOLE_SYSTEM.includes(name)));
}

function routeOf(hash) {
  const [, section, name, search] = hash.match(/^#?\/?([^/?]*)(?:\/([^?]+))?\??(.*)$/s);
  const given = new URLSearchParams(search);
  const values = Object.fromEntries([...given.keys()].map((key) => [key, key === "label" ? given.getAll(key) : given.get(key)]));
  const decoded = name && new URLSearchParams(`name=${name.replace(/[+&]/g, encodeURIComponent)}`).get("name").replace(/\0$/, "");
  return { section: Object.hasOwn(LISTS, section) ? section : sections()[0], name: decoded, values };
}

async function open() {
  visit?.abort();
  const { signal } = (visit = new AbortController());
  const route = routeOf(location.hash);
  const page = (route.name && DETAILS[route.section]) || LISTS[route.section];
  const key = JSON.stringify([route.section, route.name]);
  render(header, frame(route.section));
  document.title = visible(`${page.title(route)} · Sagas`);
  for (let data = null; !signal.aborted; ) {
    const began = performance.now();
    try {
      data = await page.load(route, signal, data);
      if (signal.aborted) return;
      show(key, () => page.view(data, route, redraw));
      trouble.replaceChildren();
    } catch (error) {
      if (signal.aborted) return;
      data = null;
      report(error, key, page, route);
    }
    // A page that is slow to make is asked for less often.
    await pause(data && page.pause ? page.pause(data) : Math.max(REFRESH_MS, 4 * (performance.now() - began)));
    // Its last visit is all that a hidden page costs the server.
    if (document.hidden) return;
  }
}

function show(key, view) {
  const isNew = shown && shown.key !== key;
  shown = { key, view };
  redraw();
  if (isNew) {
    scrollTo(0, 0);
    main.focus({ preventScroll: true });
  }
}

function redraw() {
  const focused = document.activeElement;
  render(main, h("div.stack", { key: shown.key }, shown.view()));
  // As when the button of an answered escalation has gone.
  if (!focused.isConnected) main.focus({ preventScroll: true });
}

function report(error, key, page, route) {
  if (error instanceof Problem && error.status < 500 && error.status !== 429) {
    const refusal = h("div.card", empty(error.status === 404 ? "Not found" : "That did not work", error.message));
    show(key, () => page.refused?.(refusal, route) ?? refusal);
    return;
  }
  if (!(error instanceof Problem || error instanceof TypeError)) throw error;
  const cause = error instanceof Problem ? error.message : "The server does not answer.";
  if (shown?.key !== key) show(key, () => h("div.card", empty("Not loaded yet", cause)));
  render(trouble, `${cause} What you see may be out of date. Trying again…`);
}

function pause(ms) {
  return new Promise((resolve) => setTimeout(resolve, ms));
}

function frame(section) {
  const tab = (name) => h("a", { href: address(name), "aria-current": name === section && "page" }, capital(name));
  const signOut = () => post("sign-out").finally(() => location.reload());
  return [
    h("button.unseen", { onclick: () => main.focus() }, "Skip to the content"),
    h("a.brand", { href: "#/", title: session.database }, h("img", { src: "console/static/icon.svg", alt: "", width: 24, height: 24 }), "Sagas"),
    h("nav", { "aria-label": "Sections" }, sections().map(tab)),
    h("div.row",
      h("span.quiet", { title: `Scopes: ${session.scopes.join(", ")}${session.narrowed ? `, for ${session.narrowed}` : ""}` }, session.name),
      h("button.plain", { onclick: switchTheme }, "Theme"),
      h("button.plain", { onclick: signOut }, "Sign out")),
  ];
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const chosen = (dataset.theme || system) === "dark" ? "light" : "dark";
  dataset.theme = chosen === system ? "" : chosen;
  localStorage.setItem("orchestrator-theme", dataset.theme);
}

while (!session.name) {
  try {
    Object.assign(session, await get("console/data/session"));
  } catch (error) {
    report(error, "", {}, {});
    await pause(REFRESH_MS);
  }
}
addEventListener("hashchange", open);
addEventListener("acted", open);
addEventListener("moved", open);
addEventListener("resize", () => shown && redraw());
document.addEventListener("visibilitychange", () => document.hidden || open());
open();
