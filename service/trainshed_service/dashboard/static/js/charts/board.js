// A toolbar and a grid of charts.

import { h, render } from "../core/dom.js";
import { count } from "../core/format.js";
import { childOf } from "../core/poll.js";
import { empty } from "../ui/notices.js";
import { createChart } from "./chart.js";
import { createSettings } from "./settings.js";

const PAGE = 24;

/**
 * `show` takes `{plan, marks, hasRanks, whenEmpty}`. `plan(settings)` lists the charts, each as
 * `{title, curves, large}`. `onSettings` is called after the user changes what is shown, and
 * `onRefusal` when a chart's request is refused. With `hasAxes`, the user chooses the x axis.
 */
export function createBoard(
  signal,
  { onSettings = () => {}, onRefusal = () => {}, hasAxes = false },
) {
  const { settings, toolbar, offerRanks } = createSettings(
    (needsData) => {
      if (needsData) {
        arrange();
        onSettings();
      }
      for (const chart of charts.values()) chart.redraw();
    },
    signal,
    hasAxes,
  );
  const grid = h("div.charts");
  const footer = h("div.footer");
  const charts = new Map();
  let content = null;
  let fewerMarks = [];
  let limit = PAGE;

  function chartFor(title) {
    if (!charts.has(title)) {
      const controller = childOf(signal);
      charts.set(title, {
        controller,
        ...createChart(title, settings, controller.signal, onRefusal),
      });
    }
    return charts.get(title);
  }

  function showMore() {
    limit += PAGE;
    arrange();
  }

  function arrange() {
    const all = content.plan(settings);
    const matching = all.filter(({ title }) =>
      title.toLowerCase().includes(settings.series.toLowerCase()),
    );
    const shown = matching.slice(0, limit);
    for (const [title, chart] of charts) {
      if (shown.some((planned) => planned.title === title)) continue;
      chart.controller.abort();
      chart.element.remove();
      charts.delete(title);
    }
    shown.forEach(({ title, curves, large = false }, index) => {
      const { element, update } = chartFor(title);
      element.classList.toggle("large", large || shown.length === 1);
      if (grid.children[index] !== element)
        grid.insertBefore(element, grid.children[index] ?? null);
      // A small chart has no room for every checkpoint.
      update(curves, large ? content.marks : fewerMarks);
    });
    // Where an axis leaves no charts, the user must be able to choose another.
    toolbar.hidden = !all.length && settings.x === "iterations";
    offerRanks(content.hasRanks);
    const rest = matching.length - shown.length;
    render(
      footer,
      !all.length && content.whenEmpty(),
      all.length > 0 &&
        !shown.length &&
        empty("No series matches", h("p", "Change or clear the filter.")),
      rest > 0 &&
        h("button", { type: "button", onclick: showMore }, `Show more (${count(rest)} left)`),
    );
  }

  toolbar.hidden = true;
  return {
    element: h("section.stack", toolbar, grid, footer),
    settings,
    show(newContent) {
      if (newContent.marks !== content?.marks)
        fewerMarks = newContent.marks.filter(({ kind }) => kind !== "checkpoint");
      content = newContent;
      arrange();
    },
  };
}
