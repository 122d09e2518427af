// Finds the points of a curve that stand far out from their neighbours.

import { median, sum } from "../core/numbers.js";

const NEIGHBOURS = 8;
/** A spike stands out by this many times its neighbours' scatter, and this share of the height. */
const [SCATTERS, SHARE] = [3, 0.15];
const MAX_SPIKES = 20;

/** Peaks of `edge`, which is the points' maxima, or with a `sign` of -1 their minima. */
function peaks({ min, max }, edge, sign, height) {
  const around = (values, index) =>
    values
      .slice(Math.max(0, index - NEIGHBOURS), index + NEIGHBOURS + 1)
      .filter((value) => value !== null);
  // A few neighbours may be calm by chance, so the whole curve's usual step counts too.
  const step = median(edge.slice(1).map((value, index) => Math.abs(value - edge[index])));
  return edge.flatMap((value, index) => {
    // The first point is the highest of most losses, and no spike.
    const isPeak =
      index > 0 &&
      value !== null &&
      sign * (value - edge[index - 1]) > 0 &&
      sign * (value - (edge[index + 1] ?? value)) >= 0;
    if (!isPeak) return [];
    const usual = median(around(edge, index));
    const excess = sign * (value - usual);
    if (excess <= SHARE * height) return [];
    const deviations = around(edge, index).map((other) => Math.abs(other - usual));
    const jitter = (sum(deviations) - excess) / deviations.length;
    const scatter = (median(around(max, index)) - median(around(min, index))) / 2 + 1.5 * jitter;
    return excess > SCATTERS * Math.max(scatter, step) ? [{ index, value, excess }] : [];
  });
}

/** The largest ones, each as the `index` of its point and the `value` that it reached. */
export function findSpikes(history) {
  const [highs, lows] = [history.max, history.min].map((all) => all.filter((v) => v !== null));
  const height = Math.max(...highs) - Math.min(...lows);
  return [...peaks(history, history.max, 1, height), ...peaks(history, history.min, -1, height)]
    .sort((a, b) => b.excess - a.excess)
    .slice(0, MAX_SPIKES);
}
