// The drawing area of one chart.

import { h } from "../core/dom.js";
import { ticksOf } from "./axes.js";
import { loadPlotly } from "./plotly.js";
import { attachReadout } from "./readout.js";
import { isDuration } from "./series.js";
import { toTraces } from "./traces.js";

const MARGIN = { l: 62, r: 14, t: 8, b: 26, autoexpand: false };
const CONFIG = {
  displayModeBar: false,
  doubleClick: false,
  showTips: false,
  showAxisRangeEntryBoxes: false,
};
const AXIS = { gridcolor: "#8792a226", zeroline: false, ticklabelstandoff: 4 };
const VALUES = {
  fixedrange: true,
  exponentformat: "e",
  minexponent: 5,
  minorloglabels: "complete",
};
const SECONDS = { tickformat: "~s", ticksuffix: "s" };

/** A share of the values' size. Less than this between them is rounding, as of 32-bit numbers. */
const FLAT = 1e-6;

/** A range around a constant. plotly would add 1 on each side, or magnify the rounding. */
function flatRange(lines, { log, band }) {
  const values = lines
    .flatMap(({ history }) => (band ? [...history.min, ...history.max] : history.mean))
    .filter((value) => value !== null && (!log || value > 0));
  const [value] = values;
  const isFlat = value && values.every((other) => Math.abs(other / value - 1) < FLAT);
  if (!isFlat) return { autorange: true };
  const range = [value - Math.abs(value) / 2, value + Math.abs(value) / 2];
  return { range: log ? range.map(Math.log10) : range };
}

function layoutFor(element, { lines, range, settings }) {
  const unit = lines.length && isDuration(lines[0].name) ? SECONDS : {};
  return {
    width: element.clientWidth,
    height: element.clientHeight,
    margin: MARGIN,
    paper_bgcolor: "#0000",
    plot_bgcolor: "#0000",
    font: { family: getComputedStyle(element).fontFamily, size: 11 },
    showlegend: false,
    hovermode: false,
    // On a touch screen, a drag has to scroll the page.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    xaxis: {
      ...AXIS,
      range: [...range],
      exponentformat: "SI",
      minexponent: 4,
      ...ticksOf(settings.x, range, element.clientWidth),
    },
    yaxis: {
      ...AXIS,
      ...VALUES,
      ...unit,
      ...flatRange(lines, settings),
      type: settings.log ? "log" : "linear",
    },
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
  };
}

/** `onZoom` gets the stretch of x that the user dragged over, or nulls for a double click. */
export function createPlot(onZoom, signal) {
  const canvas = h("div.canvas");
  const element = h("div.plot", canvas);
  let scene = null;
  let dragging = false;
  let drawn = null;
  let drawnWidth = 0;

  async function paint() {
    const Plotly = await loadPlotly();
    // Drawing during a drag would take the zoom box from under the pointer.
    if (!scene || dragging || signal.aborted || !element.clientWidth) return;
    const { lines, marks, settings } = scene;
    const isFirst = !drawnWidth;
    [drawn, drawnWidth] = [scene, element.clientWidth];
    await Plotly.react(canvas, toTraces(lines, marks, settings), layoutFor(element, scene), CONFIG);
    if (!isFirst) return;
    canvas.on("plotly_relayout", (change) => {
      if (Object.keys(change).some((key) => key.startsWith("xaxis.range")))
        onZoom(...canvas.layout.xaxis.range);
    });
  }

  function endDrag() {
    dragging = false;
    // plotly reads the zoom box on the mouse event that follows this one.
    setTimeout(() => drawn !== scene && paint());
  }

  // plotly times its own double click, and misses one while the page is busy drawing.
  const onPress = ({ detail }) => detail === 2 && onZoom(null, null);
  canvas.addEventListener("mousedown", onPress, { capture: true });
  canvas.addEventListener("pointerdown", () => (dragging = true));
  addEventListener("pointercancel", endDrag, { signal });
  addEventListener("pointerup", endDrag, { signal });

  const resizes = new ResizeObserver(
    () => drawnWidth && drawnWidth !== element.clientWidth && paint(),
  );
  resizes.observe(element);
  signal.addEventListener("abort", () => {
    resizes.disconnect();
    window.Plotly?.purge(canvas);
  });
  attachReadout(element, MARGIN, () => scene);

  return {
    element,
    draw(newScene) {
      scene = newScene;
      return paint();
    },
  };
}
