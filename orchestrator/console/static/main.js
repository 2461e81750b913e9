// This module shows the page that the URL names, and refreshes it for as long as the browser's tab is visible.
//
// A page exports `title(route)`, `load(route, signal, previousData)` and `view(data, route, redraw)`. It may also export
// `refreshDelay(data)`, and `errorView(error, route)` for a request that the server has refused.

import { Problem, get, post, session } from "./api.js";
import * as decisions from "./decisions.js";
import { h, render, visible } from "./dom.js";
import * as entities from "./entities.js";
import * as facts from "./facts.js";
import * as inbox from "./inbox.js";
import * as overview from "./overview.js";
import { pageUrl, empty } from "./components.js";
import * as queues from "./queues.js";
import * as run from "./run.js";
import * as runs from "./runs.js";
import { capital, counted, number } from "./format.js";
import * as workers from "./workers.js";

const LISTS = { overview, runs, entities: entities.all, inbox, workers, queues, decisions: decisions.all, facts: facts.all };
const DETAILS = { runs: run, entities: entities.one, decisions: decisions.one, facts: facts.one };
const UNRESTRICTED_ONLY = ["overview", "workers", "facts"];
const REFRESH_MS = 2000;
const [header, main, connectionError] = ["header", "main", "connection-error"].map((id) => document.getElementById(id));
let pageLoad = null;
let shown = null;
let waiting = null;

function sections() {
  const isOutOfReach = (name) => UNRESTRICTED_ONLY.includes(name) || (name === "entities" && !session.entities.length);
  return Object.keys(LISTS).filter((name) => !(session.narrowed && isOutOfReach(name)));
}

function routeOf(hash) {
  const [, section, name, search] = hash.match(/^#?\/?([^/?]*)(?:\/([^?]+))?\??(.*)$/s);
  const given = new URLSearchParams(search);
  const values = Object.fromEntries([...given.keys()].map((key) => [key, key === "label" ? given.getAll(key) : given.get(key)]));
  const decoded = name && new URLSearchParams(`name=${name.replace(/[+&]/g, encodeURIComponent)}`).get("name").replace(/\0$/, "");
  // `#/escalations` is another URL for the inbox.
  const known = section === "escalations" ? "inbox" : section;
  return { section: Object.hasOwn(LISTS, known) ? known : sections()[0], name: decoded, values };
}

async function openPage() {
  pageLoad?.abort();
  const { signal } = (pageLoad = new AbortController());
  const route = routeOf(location.hash);
  const page = (route.name && DETAILS[route.section]) || LISTS[route.section];
  const key = JSON.stringify([route.section, route.name]);
  render(header, headerContent(route.section));
  document.title = visible(`${page.title(route)} · Sagas`);
  countInbox(route.section, signal);
  for (let data = null; !signal.aborted; ) {
    const began = performance.now();
    try {
      data = await page.load(route, signal, data);
      if (signal.aborted) return;
      show(key, () => page.view(data, route, redraw));
      connectionError.replaceChildren();
    } catch (error) {
      if (signal.aborted) return;
      data = null;
      showError(error, key, page, route);
    }
    // A page that is slow to load is refreshed less often.
    await sleep(data && page.refreshDelay ? page.refreshDelay(data) : Math.max(REFRESH_MS, 4 * (performance.now() - began)));
    // A hidden tab stops refreshing, and starts again when it becomes visible.
    if (document.hidden) return;
  }
}

/** Keeps the navigation's count of the open questions and escalations up to date. */
async function countInbox(section, signal) {
  while (!signal.aborted) {
    const began = performance.now();
    // The page itself reports a server that does not answer.
    waiting = await get("console/data/inbox", {}, signal).catch(() => waiting);
    if (!signal.aborted) render(header, headerContent(section));
    await sleep(Math.max(REFRESH_MS, 20 * (performance.now() - began)));
    if (document.hidden) return;
  }
}

function inboxCount() {
  if (!waiting || waiting.questions + waiting.escalations === 0) return null;
  const { questions, escalations, most } = waiting;
  const title = `${counted(questions, "question")} and ${escalations < most ? "" : "at least "}${counted(escalations, "escalation")}`;
  return [" ", h("span.badge.escalated", { title }, number(questions + escalations), escalations >= most && "+")];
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
  // The focused element may have gone, as the button of a resolved escalation does.
  if (!focused.isConnected) main.focus({ preventScroll: true });
}

function showError(error, key, page, route) {
  if (error instanceof Problem && error.status < 500 && error.status !== 429) {
    const refusal = h("div.card", empty(error.status === 404 ? "Not found" : "That did not work", error.message));
    show(key, () => page.errorView?.(refusal, route) ?? refusal);
    return;
  }
  if (!(error instanceof Problem || error instanceof TypeError)) throw error;
  const cause = error instanceof Problem ? error.message : "The server does not answer.";
  if (shown?.key !== key) show(key, () => h("div.card", empty("Not loaded yet", cause)));
  render(connectionError, `${cause} What you see may be out of date. Trying again…`);
}

function sleep(ms) {
  return new Promise((resolve) => setTimeout(resolve, ms));
}

function headerContent(section) {
  const tab = (name) => h("a", { href: pageUrl(name), "aria-current": name === section && "page" }, capital(name), name === "inbox" && inboxCount());
  const signOut = () => post("sign-out").finally(() => location.reload());
  return [
    h("button.visually-hidden", { onclick: () => main.focus() }, "Skip to the content"),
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
    showError(error, "", {}, {});
    await sleep(REFRESH_MS);
  }
}
addEventListener("hashchange", openPage);
addEventListener("actionsent", openPage);
addEventListener("versionchosen", openPage);
addEventListener("resize", () => shown && redraw());
document.addEventListener("visibilitychange", () => document.hidden || openPage());
openPage();
