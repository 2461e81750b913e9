// This module draws bar charts and line charts over time. A series has the colour of the status that it is named after.

import { h } from "./dom.js";
import { number } from "./format.js";

const [WIDTH, HEIGHT] = [600, 100];

/** Returns a stacked bar chart. Each point has a `title`, and `values` by series. */
export function bars(label, points, ticks) {
  const top = roundUp(Math.max(...points.map(({ values }) => Object.values(values).reduce((a, b) => a + b, 0))));
  const step = WIDTH / points.length;
  return frame(label, top, ticks, points.map(({ title, values }, index) => {
    let y = HEIGHT;
    return h("g", h("title", title), Object.entries(values).filter(([, value]) => value).map(([series, value]) => {
      const height = Math.max((value / top) * HEIGHT, 1);
      return h("rect", { class: series, x: index * step + 1, y: (y -= height), width: step - 2, height });
    }));
  }));
}

/** Returns a line chart. Each point has `values` by series, and a `share` of the width as its position. */
export function lines(label, points, ticks) {
  const top = roundUp(Math.max(...points.flatMap(({ values }) => Object.values(values))));
  return frame(label, top, ticks, Object.keys(points[0].values).reverse().map((series) => {
    const places = points.map(({ share, values }) => `${share * WIDTH},${HEIGHT - (values[series] / top) * HEIGHT}`);
    return h("polyline", { class: series, points: [...places, places.at(-1)].join(" ") });
  }));
}

function frame(label, top, ticks, shapes) {
  const levels = [1, 0.5, 0];
  return h("div.chart",
    h("div.scale", { "aria-hidden": "true" }, levels.map((level) => h("span", number(top * level)))),
    h("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", role: "img", "aria-label": label },
      levels.map((level) => h("line", { x1: 0, x2: WIDTH, y1: HEIGHT * level, y2: HEIGHT * level })), shapes),
    h("div.axis", ticks.map((tick) => h("span", tick))));
}

function roundUp(most) {
  const power = 10 ** Math.floor(Math.log10(Math.max(most, 1)));
  return [2, 4, 6, 8, 10].map((factor) => factor * power).find((top) => top >= most);
}
