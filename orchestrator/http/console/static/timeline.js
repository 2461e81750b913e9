// A run's attempts, in a lane for each worker. Where they are too many, the lane shows how many ran at once.

import { h } from "./dom.js";
import { card } from "./parts.js";
import { capital, counted, duration, number } from "./words.js";

const ROW = 23;
const LOOKS = { completed: "completed", running: "running", failed: "failed or lost", compensated: "undo", waiting: "paused or stopped" };

export function timeline({ timeline: { waited, seconds, lanes } }, choose) {
  if (!lanes.length) return card("Attempts by worker", h("p.quiet", "No worker has claimed a step yet."));
  return card("Attempts by worker",
    h("div.lanes",
      lanes.map((lane) => [
        h("div.who", { title: lane.worker }, lane.worker ?? "all other workers", h("small", counted(lane.count, "attempt"), lane.failed > 0 && `, ${number(lane.failed)} failed`)),
        lane.attempts ? attempts(lane.attempts, choose) : bands(lane),
      ]),
      h("div.axis", [0, 0.25, 0.5, 0.75, 1].map((share) => h("span", share ? `+${duration(share * seconds)}` : "first claim")))),
    h("p.legend", Object.entries(LOOKS).map(([look, words]) => h("span", { class: look }, words))),
    waited >= 1 && h("p.quiet", `The first claim came ${duration(waited)} after the run's start.`));
}

function attempts(found, choose) {
  const rows = Math.max(...found.map((each) => each.row)) + 1;
  return h("div.lane", { style: `height:${rows * ROW + 3}px` }, found.map((each) => {
    const words = `${capital(each.what)}, attempt ${each.attempt}: ${each.outcome ?? "running"}, ${duration(each.seconds)}`;
    return h("button.bar", {
      class: each.look, title: words, "aria-label": words, onclick: () => choose([each.step]),
      style: `left:min(${each.left * 100}%,100% - 5px);width:${each.width * 100}%;top:${each.row * ROW + 3}px`,
    }, each.width > 0.04 && each.step);
  }));
}

function bands({ bands: byLook, count }) {
  const series = Object.entries(byLook).sort(([a], [b]) => (a === "failed") - (b === "failed"));
  const totals = series[0][1].map((_, band) => series.reduce((sum, [, counts]) => sum + counts[band], 0));
  const top = Math.max(...totals);
  return h("svg.lane", { viewBox: `0 0 ${totals.length} 1`, preserveAspectRatio: "none", role: "img", "aria-label": `${counted(count, "attempt")} over time` },
    totals.map((_, band) => {
      let y = 1;
      return series.filter(([, counts]) => counts[band]).map(([look, counts]) => {
        const height = Math.max(counts[band] / top, look === "failed" ? 0.25 : 0.05);
        return h("rect", { class: look, x: band, width: 0.9, y: Math.max((y -= height), 0), height });
      });
    }));
}
