// What the x axis can count. An `axis` is the service's table from a job's iterations to that.
// `lack` says why a job may have none.

import * as format from "../core/format.js";

export const UNITS = {
  iterations: {
    label: "Iterations",
    noun: "iteration",
    isWhole: true,
    describe: (x) => `Iteration ${format.count(x)}`,
  },
  epochs: {
    label: "Epochs done",
    noun: "epoch",
    lack: "A job needs data to have epochs, and a script has only those that it logs.",
    describe: (x) => `After ${format.value(x)} epochs`,
  },
  samples: {
    label: "Samples",
    noun: "sample",
    lack: "Only the built-in loop counts them, in a job with data.",
    isWhole: true,
    describe: (x) => `After ${format.plural(Math.round(x), "sample")}`,
  },
  seconds: {
    label: "Time",
    noun: "second",
    lack: "Time is counted from a job's first training value to its later ones.",
    describe: (x) => `After ${format.duration(x)}`,
  },
};

const TICK_PIXELS = 110;
const TIME_STEPS = [1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21_600, 43_200, 86_400];

/** Linear between the knots, and beyond them along the nearest stretch. */
function interpolate(from, to, value) {
  let [low, high] = [0, from.length - 1];
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (from[middle] <= value) low = middle;
    else high = middle;
  }
  const run = from[high] - from[low];
  return run ? to[low] + ((value - from[low]) * (to[high] - to[low])) / run : to[low];
}

export const toX = (axis, iteration) =>
  axis ? Math.max(0, interpolate(axis.iteration, axis.value, iteration)) : iteration;
export const toIteration = (axis, x) => (axis ? interpolate(axis.value, axis.iteration, x) : x);

/** plotly's tick settings. Time is ticked in minutes and hours rather than in thousands. */
export function ticksOf(unit, [start, end], width) {
  if (unit !== "seconds") return { dtick: UNITS[unit].isWhole && end - start < 8 ? 1 : null };
  const least = ((end - start) * TICK_PIXELS) / width;
  if (least < 1) return { ticksuffix: " s" };
  const step = TIME_STEPS.find((each) => each >= least) ?? Math.ceil(least / 86_400) * 86_400;
  const first = Math.ceil(start / step);
  const length = Math.floor(end / step) - first + 1;
  const tickvals = Array.from({ length }, (_, index) => (first + index) * step);
  const text = (seconds) => (seconds < 60 ? `${seconds} s` : format.duration(seconds));
  return { tickvals, ticktext: tickvals.map((seconds) => text(seconds).replace(/ 0 \w+$/, "")) };
}
