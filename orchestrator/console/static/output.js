// This module shows the ends of a run's output streams, and follows them while the run is open.
//
// Following has a request of its own, which does not replay the run, and it redraws only the streams.

import { get, segment } from "./api.js";
import { h, render } from "./dom.js";
import { code } from "./components.js";

const PAUSE_MS = 50;
const path = (runId) => `console/data/runs/${segment(runId)}/output`;

/** Returns a run's streams as of the page's version. Unless that is in the past, they then keep themselves up to date. */
export async function loadOutput(run, isPast, signal, previous) {
  if (!run.has_output) return null;
  const output = previous ?? (await get(path(run.id), { at: run.version }, signal));
  // A hook may write after its run has ended.
  output.isWanted = () => !isPast && !signal.aborted && !document.hidden && (run.ended_at == null || output.version < run.latest);
  if (!output.isFollowed) follow(run.id, output, signal);
  return output;
}

async function follow(runId, output, signal) {
  output.isFollowed = true;
  try {
    while (output.isWanted()) {
      const change = await get(path(runId), { seen: output.version }, signal);
      if (change) apply(output, change);
      const element = document.getElementById("output");
      if (element?.renderedAttributes.key === output && (change?.is_whole || change?.streams.length)) render(element, cards(runId, output));
      await new Promise((resolve) => setTimeout(resolve, PAUSE_MS));
    }
  } catch {
    // The page reports the same error, and its next refresh begins to follow again.
  }
  output.isFollowed = false;
}

function apply(output, change) {
  if (change.is_whole) return Object.assign(output, change);
  output.version = change.version;
  for (const added of change.streams) {
    const stream = output.streams.find(({ name }) => name === added.name);
    if (!stream) output.streams.push(added);
    else if (added.is_cut) Object.assign(stream, added);
    else append(stream, added.parts, output);
  }
}

function append(stream, added, { max_chars: maxChars, max_parts: maxParts }) {
  const { parts } = stream;
  if (parts.at(-1)?.kind === "text" && added[0]?.kind === "text") parts.at(-1).text += added.shift().text;
  parts.push(...added);
  let excess = parts.reduce((sum, { text }) => sum + text.length, 0) - maxChars;
  // A stream is cut only when it has twice its limit, so that the text does not move with every chunk.
  if (excess <= maxChars && parts.length <= 2 * maxParts) return;
  while (parts.length > maxParts || (parts.length > 1 && parts[0].text.length <= excess)) excess -= parts.shift().text.length;
  if (excess > 0 && parts[0].kind === "text") parts[0].text = parts[0].text.slice(excess);
  stream.is_cut = true;
}

export function outputCards({ id, output }) {
  return output && h("div.halves", { id: "output", key: output }, cards(id, output));
}

function cards(runId, { streams }) {
  return streams.map(({ name, parts, is_cut }) => h("section.card", { key: name, "aria-label": `Stream ${name}` },
    h("h2", "Stream ", code(name)),
    is_cut && h("p.quiet", "Only the end is shown. ", code(`orchestrator stream RUN${name === "output" ? "" : " NAME"}`), " prints it all."),
    h("div.viewport.from-end.stream", { tabindex: 0, role: "group", "aria-label": "Chunks" }, h("div", parts.length
      ? parts.map(({ kind, text }) => h("div", { class: kind === "text" ? "prose" : "json" }, text))
      : h("p.quiet", "What was written has been retracted.")))));
}
