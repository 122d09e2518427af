// The values under the pointer. With the focus on a chart, the arrow keys move it too.

import { h, render } from "../core/dom.js";
import * as format from "../core/format.js";
import { swatch } from "../ui/job-parts.js";
import { UNITS } from "./axes.js";
import { MARKS } from "./traces.js";

const MARK_REACH_PX = 6;
const MAX_MARKS = 3;
const MAX_LINES = 16;
/** The share of the width that an arrow key moves. */
const STRIDE = 0.02;
const DIRECTIONS = { ArrowLeft: -1, ArrowRight: 1 };

const nearest = (xs, x) =>
  xs.reduce((best, each, i) => (Math.abs(each - x) < Math.abs(xs[best] - x) ? i : best), 0);

function lineRow({ history, smoothed, label, color, dash }, index, shownIteration) {
  const [iteration, mean, min, max] = ["iteration", "mean", "min", "max"].map(
    (key) => history[key][index],
  );
  const notes = [
    smoothed && mean !== null && `smoothed ${format.value(smoothed[index])}`,
    min !== max && `${format.value(min)} to ${format.value(max)}`,
    iteration !== shownIteration && `at iteration ${format.count(iteration)}`,
  ];
  return h(
    "div.reading",
    h("span.label", swatch(color, dash), label),
    h("b", mean === null ? "not finite" : format.value(mean)),
    h("span.muted", notes.filter(Boolean).join(" · ")),
  );
}

function readings({ lines, marks, settings }, x, reach) {
  const points = lines.map((line) => ({ line, index: nearest(line.x, x) }));
  const places = points.map(({ line, index }) => line.x[index]);
  const closest = nearest(places, x);
  const { line, index } = points[closest];
  const near = marks.filter((mark) => Math.abs(mark.x - x) <= reach).slice(-MAX_MARKS);
  const shownIteration = line.axis ? null : places[closest];
  return [
    h(
      "div.row.apart",
      h("b", UNITS[settings.x].describe(places[closest])),
      h("span.muted", format.clock(line.history.time[index])),
    ),
    h(
      "div.readings",
      points.slice(0, MAX_LINES).map(({ line, index }) => lineRow(line, index, shownIteration)),
    ),
    lines.length > MAX_LINES && h("div.muted", `and ${lines.length - MAX_LINES} more`),
    near.map(({ kind, text }) => h("div", glyph(kind), text)),
  ];
}

/** The places that neither the keys nor the pointer should miss. */
const landmarks = ({ lines, marks }) => [
  ...lines.flatMap(({ x, spikes }) => spikes.map(({ index }) => x[index])),
  ...marks.filter(({ kind }) => kind !== "checkpoint").map(({ x }) => x),
];

/** Where an arrow key leads: a stride on but at least one point, and never past a landmark. */
function step(scene, x, direction, stride) {
  const next = (places) =>
    places.reduce(
      (best, place) =>
        direction * place > direction * x ? Math.min(best, direction * place) : best,
      Infinity,
    );
  const point = next(scene.lines.flatMap((line) => line.x));
  return direction * Math.min(Math.max(point, direction * x + stride), next(landmarks(scene)));
}

export const glyph = (kind) =>
  h("span.glyph", { style: { color: MARKS[kind].color } }, MARKS[kind].glyph);

export function attachReadout(element, margin, getScene) {
  const rule = h("div.rule", { hidden: true });
  const box = h("div.readout", { hidden: true, role: "status" });
  let x = Infinity;

  const hide = () => (rule.hidden = box.hidden = true);
  const plotWidth = () => element.clientWidth - margin.l - margin.r;
  const perPixel = ({ range: [start, end] }) => (end - start) / plotWidth();

  function show(scene, wanted) {
    const [start, end] = scene.range;
    x = Math.min(Math.max(wanted, start), end);
    render(box, readings(scene, x, MARK_REACH_PX * perPixel(scene)));
    rule.hidden = box.hidden = false;
    const left = margin.l + (x - start) / perPixel(scene);
    const fitsRight = left + 12 + box.offsetWidth < element.clientWidth;
    rule.style.left = `${left}px`;
    box.style.left = `${fitsRight ? left + 12 : Math.max(0, left - 12 - box.offsetWidth)}px`;
  }

  function follow(event, scene) {
    const pixels = event.clientX - element.getBoundingClientRect().left - margin.l;
    const under = scene.range[0] + pixels * perPixel(scene);
    const places = landmarks(scene);
    const landmark = places[nearest(places, under)];
    show(scene, Math.abs(landmark - under) <= MARK_REACH_PX * perPixel(scene) ? landmark : under);
  }

  function move(event, scene) {
    const [start, end] = scene.range;
    const stride = event.shiftKey ? 0 : STRIDE * (end - start);
    if (event.key === "Escape") return hide();
    if (event.key === "Home" || event.key === "End")
      show(scene, event.key === "Home" ? start : end);
    else if (Object.hasOwn(DIRECTIONS, event.key))
      show(scene, step(scene, Math.min(x, end), DIRECTIONS[event.key], stride));
    else return;
    event.preventDefault();
  }

  const withScene = (handle) => (event) => getScene()?.lines.length && handle(event, getScene());
  element.append(rule, box);
  element.tabIndex = 0;
  element.role = "group";
  element.ariaLabel = "Plot. The arrow keys read its values, and with Shift each one.";
  element.addEventListener("pointermove", withScene(follow));
  element.addEventListener("click", withScene(follow));
  element.addEventListener("keydown", withScene(move));
  element.addEventListener("mouseleave", hide);
  element.addEventListener("blur", hide);
}
