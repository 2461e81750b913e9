// This module draws a run's graph of steps. While the run is undone, the arrows point backwards.

import { h } from "./dom.js";
import { arrange, baseName } from "./graph-layout.js";
import { legend } from "./components.js";
import { counted, number } from "./format.js";

// A box with several steps shows the first of these statuses that any of its steps has.
const STATUS_PRIORITY = ["escalated", "compensating", "running", "preparing", "ready", "waiting", "delayed", "failed", "compensated", "cancelled", "pending", "completed", "skipped"];
const UNDO = ["compensating", "compensated"];
const CARD_PADDING = 48;
const MIN_WIDTH = 310;

export function graph(steps, chosen, choose) {
  const main = document.getElementById("main").clientWidth;
  const column = innerWidth > 960 ? ((main - 56) * 7) / 12 : main - 24;
  const width = Math.max(Math.floor(column - CARD_PADDING), MIN_WIDTH);
  const { boxes, links, height } = arrange(steps, width);
  traceUndo(boxes);
  const picked = new Set(chosen);
  return h("section.card", { "aria-label": "Graph" },
    h("div.row.apart", h("h2", counted(steps.length, "step")), legend(countByStatus(steps))),
    h("div.viewport", h("div.graph", { style: `width:${width}px;height:${height}px` },
      h("svg", { width, height, "aria-hidden": "true" }, links.map(link)),
      boxes.map((box) => node(box, picked, choose)))),
    links.some(isUndo) && h("p.legend", h("span.compensated", "dashed arrows: the undo, flowing back")));
}

export function countByStatus(steps) {
  const groups = Map.groupBy(steps, (step) => step.status);
  return Object.fromEntries(STATUS_PRIORITY.filter((status) => groups.has(status)).map((status) => [status, groups.get(status).length]));
}

const statusOf = (box) => (box.status ??= Object.keys(countByStatus(box.steps))[0]);
const has = (box, statuses) => box.steps.some((step) => statuses.includes(step.status));
const isUndo = ({ from, to }) => from.isUndone && to.steps.some((step) => step.attempts);

/** Marks the boxes that the undo has reached. It passes through steps without a compensation. Parents come first in `boxes`. */
function traceUndo(boxes) {
  for (const box of boxes) {
    const passes = box.steps.every((step) => !step.has_undo) && [...box.parents].some((parent) => parent.isUndone);
    box.isUndone = passes || has(box, UNDO) || box.steps.some((step) => UNDO.some((status) => step.items?.[status]));
  }
}

function link(each) {
  const { from, to, detour } = each;
  const [x1, y1, x2, y2] = [from.x + from.width / 2, from.y + from.height, to.x + to.width / 2, to.y];
  const bend = (xa, ya, xb, yb) => `C${xa},${(ya + yb) / 2} ${xb},${(ya + yb) / 2} ${xb},${yb}`;
  const undo = isUndo(each);
  const [start, end] = undo ? [y1 + 8, y2] : [y1, y2 - 7];
  const path = detour ? `${bend(x1, start, detour.x, detour.top)}V${detour.bottom}${bend(detour.x, detour.bottom, x2, end)}` : bend(x1, start, x2, end);
  const head = undo ? `${x1},${y1} ${x1 - 6},${y1 + 10} ${x1 + 6},${y1 + 10}` : `${x2},${y2} ${x2 - 4.5},${y2 - 8} ${x2 + 4.5},${y2 - 8}`;
  const linkClass = undo ? `undo ${has(from, ["compensating"]) ? "compensating" : ""}` : statusOf(to) === "pending" && "pending";
  return h("g.link", { class: linkClass }, h("path", { d: `M${x1},${start}${path}` }), h("polygon", { points: head }));
}

function node(box, picked, choose) {
  const [step] = box.steps;
  const names = box.steps.map((each) => each.name);
  const baseNames = new Set(names.map(baseName));
  const name = names.length === 1 ? step.name : baseNames.size === 1 ? `${baseName(step.name)} × ${number(names.length)}` : counted(names.length, "step");
  return h("button.node", {
    class: statusOf(box), title: name, "data-step": names.length === 1 ? step.name : null,
    "aria-pressed": String(names.some((each) => picked.has(each))), onclick: () => choose(names),
    style: `left:${box.x}px;top:${box.y}px;width:${box.width}px;height:${box.height}px`,
  }, h("strong", shortened(name)), names.length > 1 ? [cells(box), legend(countByStatus(box.steps))] : step.items ? [strip(step), legend(step.items)] : h("small", stepCaption(step)));
}

/** Shortens a long name that is a path to its last part, which is what tells such names apart. */
function shortened(name) {
  return name.length > 24 ? name.replace(/^.+[./:](?=[^\d\s./:].{2})/, "…") : name;
}

function stepCaption({ status, attempts, progress, pivot }) {
  const done = progress && (progress[1] ? `${Math.floor((100 * progress[0]) / progress[1])}%` : number(progress[0]));
  return [status, attempts > 1 && `${attempts} attempts`, done, pivot && "pivot"].filter(Boolean).join(" · ");
}

function cells({ steps, cell, columns }) {
  const size = cell > 3 ? cell - 2 : cell;
  const square = (index) => `M${(index % columns) * cell},${Math.floor(index / columns) * cell}h${size}v${size}h-${size}z`;
  const groups = Map.groupBy(steps.keys(), (index) => steps[index].status);
  return h("svg.cells", { height: Math.ceil(steps.length / columns) * cell, "aria-hidden": "true" },
    [...groups].map(([status, indexes]) => h("path", { class: status, d: indexes.map(square).join("") })));
}

/** Draws the statuses of a step's items, or a run's calls, in order. One failed item among thousands is still drawn wide enough to see. */
export function strip({ items, item_groups: groups }) {
  const total = Object.values(items).reduce((a, b) => a + b, 0) || 1;
  let x = 0;
  const parts = (groups.length ? groups : Object.entries(items)).map(([status, count]) => ({ status, x: (x += count) - count, count }));
  parts.sort((a, b) => items[b.status] - items[a.status]);
  return h("svg.strip", { viewBox: `0 0 ${total} 1`, preserveAspectRatio: "none", "shape-rendering": "crispEdges", "aria-hidden": "true" },
    h("rect.pending", { width: total, height: 1 }),
    parts.map(({ status, x, count }) => h("rect", { class: status, x: Math.min(x, total - total / 200), width: Math.max(count, total / 200), height: 1 })));
}
