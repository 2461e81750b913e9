// This module lays out a graph in layers from top to bottom. If a layer has too many steps, similar steps share a box.

const GAP = { x: 14, y: 40 };
const BOX = { smallestWidth: 90, minWidth: 104, maxWidth: 200, height: 54 };
const GROUP = { maxWidth: 560, head: 76, padding: 20, cells: 150 };
const SIDE_MARGIN = 26;

/** Returns the `boxes`, each with its `steps` and its position, the `links` between boxes, and the total `height`. */
export function arrange(steps, width) {
  const maxBoxes = Math.max(Math.floor((width - 2 * SIDE_MARGIN + GAP.x) / (BOX.minWidth + GAP.x)), 3);
  const boxOf = new Map();
  const boxes = [];
  let top = 4;
  for (const layer of layersOf(steps)) {
    const row = grouped(layer, maxBoxes).map((members) => ({ steps: members, parents: parentsOf(members, steps, boxOf) }));
    // Placing each box under the middle of its parents keeps the number of crossing links low.
    const parentCentre = ({ parents }) => [...parents].reduce((sum, each) => sum + each.x + each.width / 2, 0) / (parents.size || 1);
    row.sort((a, b) => parentCentre(a) - parentCentre(b));
    top += place(row, top, width) + GAP.y;
    for (const box of row) box.steps.forEach((step) => boxOf.set(step, box));
    boxes.push(...row);
  }
  const links = boxes.flatMap((to) => [...to.parents].map((from) => ({ from, to, detour: detour(from, to, boxes.length < 500 ? boxes : []) })));
  return { boxes, links, height: top - GAP.y + 4 };
}

function layersOf(steps) {
  const followers = steps.map(() => []);
  steps.forEach((step, index) => step.after.forEach((earlier) => followers[earlier].push(index)));
  const unmet = steps.map((step) => step.after.length);
  const layers = [];
  for (let layer = [...steps.keys()].filter((index) => !unmet[index]); layer.length; ) {
    layers.push(layer.sort((a, b) => a - b).map((index) => steps[index]));
    layer = layer.flatMap((index) => followers[index].filter((next) => --unmet[next] === 0));
  }
  return layers;
}

/** Returns a step's name without its trailing number, so that "fetch_1" and "fetch_2" have the same base name. */
export const baseName = (name) => name.replace(/[\W_]*(id)?[\W_]*\d[\d\W_]*$/i, "") || name;

function grouped(layer, maxBoxes) {
  if (layer.length <= maxBoxes) return layer.map((step) => [step]);
  const similar = [...Map.groupBy(layer, (step) => baseName(step.name)).values()].sort((a, b) => b.length - a.length);
  const maxGroups = Math.max(maxBoxes - 2, 1);
  if (similar.length <= maxGroups) return similar;
  const own = similar.slice(0, maxGroups - 1).filter((each) => each.length > 1);
  return [...own, similar.slice(own.length).flat()];
}

function parentsOf(members, steps, boxOf) {
  return new Set(members.flatMap((step) => step.after.map((index) => boxOf.get(steps[index]))));
}

/** Sets the position and size of each box in a row, and returns the row's height. */
function place(row, top, width) {
  const share = (width - 2 * SIDE_MARGIN - (row.length - 1) * GAP.x) / row.length;
  for (const box of row) {
    const isWide = box.steps.length > 12 || box.steps[0].items;
    box.width = Math.max(Math.min(share, isWide ? GROUP.maxWidth : BOX.maxWidth + (box.steps.length > 1 ? 60 : 0)), BOX.smallestWidth);
    box.height = box.steps[0].items ? GROUP.head + 14 : BOX.height;
    if (box.steps.length > 1) {
      const inner = box.width - GROUP.padding;
      box.cell = Math.max(Math.min(Math.floor(Math.sqrt((inner * GROUP.cells) / box.steps.length)), 12), 2);
      box.columns = Math.floor(inner / box.cell);
      box.height = GROUP.head + Math.ceil(box.steps.length / box.columns) * box.cell + 4;
    }
  }
  let left = Math.max((width - row.reduce((sum, box) => sum + box.width + GAP.x, -GAP.x)) / 2, 0);
  for (const box of row) {
    Object.assign(box, { x: left, y: top });
    left += box.width + GAP.x;
  }
  return Math.max(...row.map((box) => box.height));
}

/** Returns a route around the rows between a link's ends, or null if a straight link would pass behind no box. */
function detour(from, to, boxes) {
  const [a, b] = [from, to].map((box) => box.x + box.width / 2);
  const between = boxes.filter((box) => box.y > from.y && box.y < to.y);
  if (!between.some((box) => box.x < Math.max(a, b) + 8 && box.x + box.width > Math.min(a, b) - 8)) return null;
  const margin = Math.min(8 + 3 * new Set(between.map((box) => box.y)).size, SIDE_MARGIN - 2);
  const sides = [Math.min(...between.map((box) => box.x)) - margin, Math.max(...between.map((box) => box.x + box.width)) + margin];
  const x = Math.abs(sides[0] - (a + b) / 2) < Math.abs(sides[1] - (a + b) / 2) ? sides[0] : sides[1];
  return { x, top: between[0].y, bottom: to.y - GAP.y };
}
