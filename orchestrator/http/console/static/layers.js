// Lays a graph out from top to bottom. Where a layer has too many steps to read, those alike share a box.

const GAP = { x: 14, y: 40 };
const BOX = { tightest: 90, least: 104, most: 200, height: 54 };
const GROUP = { most: 560, head: 76, padding: 20, cells: 150 };
const MAX_SPARE = 26;

/** Gives `boxes`, each with its `steps` and its place, and the `links` between them. */
export function arrange(steps, width) {
  const room = Math.max(Math.floor((width - 2 * MAX_SPARE + GAP.x) / (BOX.least + GAP.x)), 3);
  const boxOf = new Map();
  const boxes = [];
  let top = 4;
  for (const layer of layersOf(steps)) {
    const row = grouped(layer, room).map((members) => ({ steps: members, parents: parentsOf(members, steps, boxOf) }));
    // Under the middle of what each follows, so that few links cross.
    const pull = ({ parents }) => [...parents].reduce((sum, each) => sum + each.x + each.width / 2, 0) / (parents.size || 1);
    row.sort((a, b) => pull(a) - pull(b));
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

/** A step's name without the number that tells it from its like. */
export const stem = (name) => name.replace(/[\W_]*(id)?[\W_]*\d[\d\W_]*$/i, "") || name;

function grouped(layer, room) {
  if (layer.length <= room) return layer.map((step) => [step]);
  const alike = [...Map.groupBy(layer, (step) => stem(step.name)).values()].sort((a, b) => b.length - a.length);
  const most = Math.max(room - 2, 1);
  if (alike.length <= most) return alike;
  const own = alike.slice(0, most - 1).filter((each) => each.length > 1);
  return [...own, alike.slice(own.length).flat()];
}

function parentsOf(members, steps, boxOf) {
  return new Set(members.flatMap((step) => step.after.map((index) => boxOf.get(steps[index]))));
}

/** Gives the row's height. */
function place(row, top, width) {
  const share = (width - 2 * MAX_SPARE - (row.length - 1) * GAP.x) / row.length;
  for (const box of row) {
    const isWide = box.steps.length > 12 || box.steps[0].items;
    box.width = Math.max(Math.min(share, isWide ? GROUP.most : BOX.most + (box.steps.length > 1 ? 60 : 0)), BOX.tightest);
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

/** Where a link passes the rows between its ends, if it would otherwise run behind a box. */
function detour(from, to, boxes) {
  const [a, b] = [from, to].map((box) => box.x + box.width / 2);
  const between = boxes.filter((box) => box.y > from.y && box.y < to.y);
  if (!between.some((box) => box.x < Math.max(a, b) + 8 && box.x + box.width > Math.min(a, b) - 8)) return null;
  const spare = Math.min(8 + 3 * new Set(between.map((box) => box.y)).size, MAX_SPARE - 2);
  const sides = [Math.min(...between.map((box) => box.x)) - spare, Math.max(...between.map((box) => box.x + box.width)) + spare];
  const x = Math.abs(sides[0] - (a + b) / 2) < Math.abs(sides[1] - (a + b) / 2) ? sides[0] : sides[1];
  return { x, top: between[0].y, bottom: to.y - GAP.y };
}
