// Turns curves and marks into plotly traces.
//
// plotly reads names, titles and hover text as HTML, so it gets numbers and colours only. Titles,
// legends and readouts are the page's own elements.

import { toX } from "./axes.js";
import { findSpikes } from "./spikes.js";

/** Told apart on both themes, and the first ones with most colour blindness too. */
const PALETTE = [
  "#3b82f6",
  "#f08c1a",
  "#14a98b",
  "#d6519c",
  "#8b6cf0",
  "#a3a01c",
  "#1cb0d8",
  "#b0714a",
  "#e5534b",
  "#7c8aa0",
];
const DASHES = ["solid", "dot", "dash", "dashdot", "longdash"];
const MAX_MARKERS = 60;

export const colorOf = (index) => PALETTE[index % PALETTE.length];
/** Each round through the palette has a dash of its own. */
export const styleOf = (index) => ({
  color: colorOf(index),
  dash: DASHES[Math.floor(index / PALETTE.length) % DASHES.length],
});

export const MARKS = {
  checkpoint: {
    label: "checkpoint",
    glyph: "▲",
    color: "#8792a2",
    symbol: "triangle-up",
    y: 0.012,
  },
  change: { label: "change", glyph: "◆", color: "#14a98b", symbol: "diamond", y: 0.012 },
  restart: { label: "restart", glyph: "┆", color: "#a371f7" },
  nonfinite: { label: "not finite", glyph: "✕", color: "#e5484d", symbol: "x", y: 0.985 },
};

/** An exponential moving average that starts at the first value, and keeps a constant exact. */
function smooth(values, keep) {
  let mean = 0;
  let weight = 0;
  return values.map((value) => {
    if (value === null) return null;
    weight = weight * keep + 1;
    mean += (value - mean) / weight;
    return mean;
  });
}

/**
 * A curve with its history, its points' places `x`, and its `spikes`. `smoothed` is null where the
 * values are drawn as they are.
 */
export function toLine(curve, history, smoothing) {
  const isLong = history.mean.length > MAX_MARKERS;
  const smoothed = smoothing > 0 && curve.noisy && isLong ? smooth(history.mean, smoothing) : null;
  const x = history.iteration.map((iteration) => toX(curve.axis, iteration));
  return { ...curve, history, x, smoothed, spikes: isLong ? findSpikes(history) : [] };
}

function band({ history, x: places, color }, log) {
  // A point with no value would tear the filled shape, and so would zero on a log scale.
  const drawable = (index) => history.min[index] !== null && (!log || history.min[index] > 0);
  const [x, low, high] = [places, history.min, history.max].map((all) =>
    all.filter((_, i) => drawable(i)),
  );
  const edge = { x, mode: "lines", line: { width: 0.5, color: `${color}30`, simplify: false } };
  return [
    { ...edge, y: low },
    { ...edge, y: high, fill: "tonexty", fillcolor: `${color}30` },
  ];
}

/** What lies behind the line: its buckets' min-max band, or else its values before smoothing. */
function backdrop(line, log) {
  const { history, color } = line;
  if (history.bucket > 1 && line.band) return band(line, log);
  if (!line.smoothed) return [];
  return [
    {
      x: line.x,
      y: history.mean,
      mode: "lines",
      line: { width: 1, color: `${color}45` },
    },
  ];
}

/** A stem and a dot for each spike that the line itself has averaged away. */
function spikeTraces({ history, x, smoothed, spikes, color }) {
  const drawn = smoothed ?? history.mean;
  const lost = spikes.filter(({ index, value }) => value !== drawn[index]);
  if (!lost.length) return [];
  return [
    {
      x: lost.flatMap(({ index }) => [x[index], x[index], null]),
      y: lost.flatMap(({ index, value }) => [drawn[index], value, null]),
      mode: "lines",
      line: { color, width: 1.5 },
    },
    {
      x: lost.map(({ index }) => x[index]),
      y: lost.map(({ value }) => value),
      mode: "markers",
      marker: { color, size: 7 },
    },
  ];
}

const stroke = ({ history, x, smoothed, color, dash, band }) => ({
  x,
  y: smoothed ?? history.mean,
  mode: history.iteration.length <= MAX_MARKERS ? "lines+markers" : "lines",
  line: { color, width: band ? 2 : 1.25, dash },
  marker: { color, size: 5 },
});

/** Marks stand on an axis of their own, from 0 to 1, so that they never move the values' axis. */
function markTrace(kind, places) {
  const { color, symbol, y } = MARKS[kind];
  if (symbol) {
    const marker = { color, symbol, size: 8 };
    return {
      x: places,
      y: places.map(() => y),
      yaxis: "y2",
      mode: "markers",
      marker,
      cliponaxis: false,
    };
  }
  const [xs, ys] = [places.flatMap((x) => [x, x, null]), places.flatMap(() => [0, 1, null])];
  return {
    x: xs,
    y: ys,
    yaxis: "y2",
    mode: "lines",
    line: { color, width: 1.25, dash: "4px,3px" },
  };
}

export const nonfiniteMarks = ({ history, x: places, label }) =>
  places.flatMap((x, index) =>
    history.nonfinite[index] ? [{ kind: "nonfinite", x, text: `${label}: NaN or infinite` }] : [],
  );

export function toTraces(lines, marks, settings) {
  const byKind = Map.groupBy(marks, (mark) => mark.kind);
  return [
    ...(settings.band ? lines.flatMap((line) => backdrop(line, settings.log)) : []),
    ...(settings.band ? lines.flatMap(spikeTraces) : []),
    ...lines.map(stroke),
    ...[...byKind].map(([kind, some]) =>
      markTrace(
        kind,
        some.map((mark) => mark.x),
      ),
    ),
  ];
}
