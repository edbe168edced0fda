import { el } from "./dom.js";

const LEAST_SPAN_MS = 60_000;
const GAP_MS = 180_000;

export const spanOf = (points) => Math.max(LEAST_SPAN_MS, points.at(-1)[0] - points[0][0]);
export const peakOf = (points) => Math.max(0, ...points.map(([, value]) => value ?? 0));

/** Points are [ms, value]. The line breaks where nothing was known. `least` keeps noise from filling the chart. */
export function chart(points, least, label) {
  const [end, span, top] = [points.at(-1)[0], spanOf(points), Math.max(least, peakOf(points))];
  const runs = [];
  points.forEach(([ms, value], index) => {
    if (value == null) return;
    const [formerMs, former] = points[index - 1] ?? [];
    if (former == null || ms - formerMs > GAP_MS) runs.push([]);
    runs.at(-1).push([100 - ((end - ms) / span) * 100, 97 - (value / top) * 92].map((each) => each.toFixed(1)));
  });
  return el(
    "svg.chart",
    { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": label },
    el("path.area", { d: runs.map((run) => `M${run[0][0]},100L${run.join(" ")}V100Z`).join("") }),
    el("path.line", { d: runs.map((run) => `M${run[0]}L${run.join(" ")}`).join("") }),
  );
}
