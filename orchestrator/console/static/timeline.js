// This module draws a run's attempts over time, with one track for each worker.
// A track with too many attempts shows how many ran at once instead.

import { h } from "./dom.js";
import { card } from "./components.js";
import { capital, counted, duration, number } from "./format.js";

const ROW_HEIGHT = 23;
const TONES = { completed: "completed", running: "running", failed: "failed or lost", compensated: "undo", waiting: "paused or stopped" };

export function timeline({ timeline: { waited, seconds, tracks }, rounds }, choose) {
  if (!tracks.length) return card("Attempts by worker", h("p.quiet", "No worker has claimed a step yet."));
  return card("Attempts by worker",
    h("div.tracks",
      tracks.map((track) => [
        h("div.worker", { title: track.worker }, track.worker ?? "all other workers", h("small", counted(track.count, "attempt"), track.failed > 0 && `, ${number(track.failed)} failed`)),
        track.attempts ? attempts(track.attempts, choose) : histogram(track),
      ]),
      h("div.axis", [0, 0.25, 0.5, 0.75, 1].map((share) => h("span", share ? `+${duration(share * seconds)}` : "first claim")))),
    h("p.legend", Object.entries(TONES).map(([tone, label]) => h("span", { class: tone }, label))),
    waited >= 1 && h("p.quiet", `The first claim came ${duration(waited)} after the ${rounds?.number > 1 ? "round" : "run"}'s start.`));
}

function attempts(found, choose) {
  const rows = Math.max(...found.map((each) => each.row)) + 1;
  return h("div.track", { style: `height:${rows * ROW_HEIGHT + 3}px` }, found.map((each) => {
    const label = `${capital(each.what)}, attempt ${each.attempt}: ${each.outcome ?? "running"}, ${duration(each.seconds)}`;
    return h("button.bar", {
      class: each.tone, title: label, "aria-label": label, onclick: () => choose([each.step]),
      style: `left:min(${each.left * 100}%,100% - 5px);width:${each.width * 100}%;top:${each.row * ROW_HEIGHT + 3}px`,
    }, each.width > 0.04 && each.step);
  }));
}

function histogram({ histogram: byTone, count }) {
  const series = Object.entries(byTone).sort(([a], [b]) => (a === "failed") - (b === "failed"));
  const totals = series[0][1].map((_, bucket) => series.reduce((sum, [, counts]) => sum + counts[bucket], 0));
  const top = Math.max(...totals);
  return h("svg.track", { viewBox: `0 0 ${totals.length} 1`, preserveAspectRatio: "none", role: "img", "aria-label": `${counted(count, "attempt")} over time` },
    totals.map((_, bucket) => {
      let y = 1;
      return series.filter(([, counts]) => counts[bucket]).map(([tone, counts]) => {
        const height = Math.max(counts[bucket] / top, tone === "failed" ? 0.25 : 0.05);
        return h("rect", { class: tone, x: bucket, width: 0.9, y: Math.max((y -= height), 0), height });
      });
    }));
}
