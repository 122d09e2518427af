// One chart: it fetches its curves while it is on screen, and draws them when they have changed.
//
// A curve is `{job, name, operation, rank, label, color}` and how to draw it: `noisy` (smoothing
// applies), `band`, `dash`, and the `axis` that places its iterations, where they are not the x.

import { revalidatingEach, url } from "../core/api.js";
import { h, render } from "../core/dom.js";
import { plural } from "../core/format.js";
import { poll } from "../core/poll.js";
import { swatch } from "../ui/job-parts.js";
import { toIteration, toX } from "./axes.js";
import { createPlot } from "./plot.js";
import { loadPlotly } from "./plotly.js";
import { glyph } from "./readout.js";
import { MARKS, nonfiniteMarks, toLine } from "./traces.js";

const PIXELS_PER_POINT = 2;

/** A power of two, so that windows of similar widths share the service's cached answers. */
const pointsFor = (width) => 2 ** Math.round(Math.log2(Math.max(width / PIXELS_PER_POINT, 128)));

const looksSame = (a, b) => ["label", "color", "axis"].every((key) => a[key] === b[key]);

/** The stretch of x to show: the zoom, or else all that there are. */
function rangeOf(lines, { start, end }) {
  const first = start ?? Math.min(...lines.map((line) => line.x[0]));
  const last =
    end ??
    Math.max(
      ...lines.map(({ axis, history }) => toX(axis, history.iteration.at(-1) + history.bucket - 1)),
    );
  if (!Number.isFinite(last - first)) return [start ?? 0, end ?? (start ?? 0) + 1];
  const padding = (last - first) * 0.006 || 1;
  return [first - padding, last + padding];
}

/** The iterations of a curve that reach to the edges of the zoom. */
function iterationsOf({ axis }, { start, end }) {
  const bound = (x, round) =>
    x === null ? null : Math.min(Math.max(0, round(toIteration(axis, x))), Number.MAX_SAFE_INTEGER);
  return { start: bound(start, Math.floor), end: bound(end, Math.ceil) };
}

export function createChart(title, settings, signal, onRefusal) {
  const plot = createPlot(settings.zoom, signal);
  const legend = h("div.legend");
  const note = h("p.note", "Loading…");
  const detail = h("span.detail");
  const element = h(
    "figure.card.chart",
    { "aria-label": title },
    h("figcaption", h("h3", title), detail, legend),
    plot.element,
  );
  plot.element.append(note);

  const hidden = new Set();
  const getHistories = revalidatingEach(signal);
  let [curves, marks, loaded] = [[], [], []];
  let onScreen = false;
  let undrawn = true;
  let [updates, answered] = [0, 0];

  /** One request brings a series of several jobs, if they need the same iterations. */
  async function fetchGroup([key, group]) {
    const { name, operation, rank } = group[0];
    const points = pointsFor(element.clientWidth);
    const query = {
      job: group.map((curve) => curve.job),
      name,
      operation,
      rank,
      points,
      ...iterationsOf(group[0], settings),
    };
    const { histories } = await getHistories(key, url("/v1/history", query));
    return group.map((curve) => ({ curve, history: histories[curve.job] }));
  }

  async function fetchAll() {
    const isZoomed = settings.start !== null || settings.end !== null;
    const groups = Map.groupBy(curves, ({ job, name, operation, rank, axis }) =>
      JSON.stringify([name, operation, rank, isZoomed && axis && job]),
    );
    const [, ...fetched] = await Promise.all([loadPlotly(), ...[...groups].map(fetchGroup)]);
    const fresh = fetched.flat();
    undrawn ||=
      fresh.length !== loaded.length ||
      fresh.some(
        ({ curve, history }, i) =>
          history !== loaded[i].history || !looksSame(curve, loaded[i].curve),
      );
    loaded = fresh;
  }

  async function refresh() {
    if (!onScreen) return;
    const asked = updates;
    if (answered !== asked) await fetchAll();
    answered = asked;
    if (undrawn) await draw();
  }

  function toggle(key) {
    if (!hidden.delete(key)) hidden.add(key);
    draw();
  }

  function draw() {
    const keyOf = (curve) => `${curve.job} ${curve.label}`;
    const lines = loaded
      .filter(({ curve, history }) => history.iteration.length && !hidden.has(keyOf(curve)))
      .map(({ curve, history }) => toLine(curve, history, settings.smoothing));
    const range = rangeOf(lines, settings);
    const inRange = [...marks, ...lines.flatMap(nonfiniteMarks)].filter(
      ({ x }) => x >= range[0] && x <= range[1],
    );
    const entry = (key, symbol, label) =>
      h(
        "button",
        {
          type: "button",
          key,
          title: label,
          "aria-pressed": String(!hidden.has(key)),
          onclick: () => toggle(key),
        },
        symbol,
        h("span", label),
      );
    render(
      legend,
      loaded.map(({ curve }) => entry(keyOf(curve), swatch(curve.color, curve.dash), curve.label)),
      [...new Set(inRange.map((mark) => mark.kind))].map((kind) =>
        entry(kind, glyph(kind), MARKS[kind].label),
      ),
    );
    const widths = lines
      .filter(({ history }) => history.min.some((min, index) => min !== history.max[index]))
      .map(({ history }) => history.bucket);
    const upTo = new Set(widths).size > 1 ? "up to " : "";
    detail.textContent =
      widths.length && element.matches(".large")
        ? `${upTo}${plural(Math.max(...widths), "iteration")} a point`
        : "";
    note.textContent = lines.length || hidden.size ? "" : "No values in this range.";
    undrawn = false;
    return plot.draw({
      lines,
      marks: inRange.filter((mark) => !hidden.has(mark.kind)),
      range,
      settings,
    });
  }

  const refreshNow = poll(
    signal,
    refresh,
    () => Infinity,
    (error) => {
      note.textContent = error.message;
      onRefusal(error);
    },
  );
  const sight = new IntersectionObserver((entries) => {
    onScreen = entries.at(-1).isIntersecting;
    refreshNow();
  });
  sight.observe(element);
  signal.addEventListener("abort", () => sight.disconnect());

  return {
    element,
    /** Say what to show, and that its values may have changed. */
    update(newCurves, newMarks) {
      undrawn ||= marks !== newMarks;
      [curves, marks] = [newCurves, newMarks];
      updates += 1;
      refreshNow();
    },
    redraw() {
      undrawn = true;
      refreshNow();
    },
  };
}
