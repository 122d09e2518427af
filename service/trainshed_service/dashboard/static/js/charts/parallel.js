// Parallel coordinates: an axis for each parameter, and a line for each trial.
//
// plotly's own needs WebGL and reads labels as HTML, so the lines are drawn on a canvas and the
// axes are the page's own elements.

import { h, render } from "../core/dom.js";
import { swatch } from "../ui/job-parts.js";
import { colorOf } from "./traces.js";

/** From the best down: each band's share of the rows, and its look. */
const BANDS = [
  { label: "best tenth", share: 0.1, color: colorOf(0), strength: 1 },
  { label: "better half", share: 0.5, color: colorOf(2), strength: 0.5 },
  { label: "the rest", share: 1, color: colorOf(9), strength: 0.4 },
];
const BEST = { label: "best", color: colorOf(1) };
/** With more lines than this they get fainter, so that their density shows. */
const FEW_LINES = 60;
/** A shorter drag is a click. */
const MIN_BRUSH = 0.02;

const percent = (share) => `${share * 100}%`;

function paint(canvas, lines, chosen) {
  const { clientWidth: width, clientHeight: height } = canvas;
  [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  const stroke = ({ places }, color, alpha, lineWidth) => {
    Object.assign(context, { strokeStyle: color, globalAlpha: alpha, lineWidth });
    context.beginPath();
    places.forEach((place, index) =>
      context.lineTo(((index + 0.5) / places.length) * width, (1 - place) * height),
    );
    context.stroke();
  };
  const alpha = Math.min(0.9, Math.sqrt(FEW_LINES / chosen.length));
  for (const line of chosen.toReversed()) {
    const { color, strength } = BANDS.find(({ share }) => line.rank < share * lines.length);
    stroke(line, color, alpha * strength, chosen.length > FEW_LINES ? 1 : 1.5);
  }
  if (chosen.length) stroke(chosen[0], BEST.color, 1, 3);
}

/**
 * `show(axes, rows)` takes the rows with the best first. An axis is a scale with a `title`, a
 * `hint` and `valueOf(row)`. Dragging along axes chooses rows: `onChoice(rows, total)`.
 */
export function createParallel(onChoice, signal) {
  const canvas = h("canvas", { role: "img", "aria-label": "A line for each trial, listed below" });
  const rails = h("div.rails");
  const brushes = new Map();
  let [axes, lines, dragged] = [[], [], null];

  function axisElement({ title, hint, ticks }, index) {
    const [low, high] = brushes.get(index) ?? [];
    const tick = ({ place, text }) =>
      h("span.tick", { title: text, style: { bottom: percent(place) } }, text);
    const brush = { bottom: percent(low), height: percent(high - low) };
    return h(
      "div.axis",
      h("b.cut", { title: hint }, title),
      h(
        "div.rail",
        { "data-axis": index },
        ticks.map(tick),
        brushes.has(index) && h("div.brush", { style: brush }),
      ),
    );
  }

  function draw() {
    const isChosen = ({ places }) =>
      [...brushes].every(([index, [low, high]]) => low <= places[index] && places[index] <= high);
    const chosen = lines.filter(isChosen);
    render(rails, axes.map(axisElement));
    clear.hidden = !brushes.size;
    paint(canvas, lines, chosen);
    if (lines.length)
      onChoice(
        chosen.map(({ row }) => row),
        lines.length,
      );
  }

  function placeOf({ clientY }, rail) {
    const { bottom, height } = rail.getBoundingClientRect();
    return Math.min(Math.max((bottom - clientY) / height, 0), 1);
  }

  function drag(event) {
    if (!dragged) return;
    const { rail, from } = dragged;
    const [index, to] = [Number(rail.dataset.axis), placeOf(event, rail)];
    if (Math.abs(to - from) < MIN_BRUSH) brushes.delete(index);
    else brushes.set(index, [Math.min(from, to), Math.max(from, to)]);
    draw();
  }

  rails.addEventListener("pointerdown", (event) => {
    const rail = event.target.closest(".rail");
    dragged = rail && { rail, from: placeOf(event, rail) };
    rail?.setPointerCapture(event.pointerId);
    drag(event);
  });
  rails.addEventListener("pointermove", drag);
  rails.addEventListener("lostpointercapture", () => (dragged = null));

  const onclick = () => {
    brushes.clear();
    draw();
  };
  const clear = h("button.link", { type: "button", onclick }, "Show all");
  const resizes = new ResizeObserver(draw);
  resizes.observe(canvas);
  signal.addEventListener("abort", () => resizes.disconnect());

  return {
    element: h(
      "figure.card.panel.stack.tight",
      { "aria-label": "Parallel coordinates" },
      h(
        "figcaption.row",
        h("h2", "Parallel coordinates"),
        h("span.muted", "Drag along an axis to choose trials."),
        clear,
        h(
          "div.legend.push",
          [BEST, ...BANDS].map(({ color, label }) => h("span", swatch(color), label)),
        ),
      ),
      h("div.sideways", h("div.parallel", canvas, rails)),
    ),
    show(newAxes, rows) {
      axes = newAxes;
      const placesOf = (row) => axes.map(({ place, valueOf }) => place(valueOf(row)));
      lines = rows.map((row, rank) => ({ row, rank, places: placesOf(row) }));
      draw();
    },
  };
}
