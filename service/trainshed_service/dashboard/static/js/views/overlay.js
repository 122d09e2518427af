// Several jobs' curves on shared charts.

import { UNITS } from "../charts/axes.js";
import { createBoard } from "../charts/board.js";
import { inReadingOrder, isNoisy } from "../charts/series.js";
import { jobPath, revalidatingEach, url } from "../core/api.js";
import { h, render } from "../core/dom.js";
import { poll } from "../core/poll.js";
import { seriesTitle } from "../ui/job-parts.js";
import { empty, showError } from "../ui/notices.js";

const NO_MARKS = [];

const noValues = () => empty("No values yet", h("p", "Curves appear once these jobs train."));
const noAxis = () => empty("Nothing to draw", h("p", "Choose another x axis."));

function plan(entries, leading) {
  const curves = entries.flatMap(({ series, ...look }) =>
    series.map(({ name, operation }) => ({
      ...look,
      name,
      operation,
      band: true,
      noisy: isNoisy({ name, operation }),
    })),
  );
  const charts = Map.groupBy(inReadingOrder(curves), ({ operation, name }) =>
    seriesTitle(operation, name),
  );
  return [...charts]
    .map(([title, curves]) => ({ title, curves, large: title === leading }))
    .sort((a, b) => b.large - a.large);
}

/**
 * `show(entries, leading)` takes each job as `{job, label, color, dash, version}`, and the title of
 * the chart to put first. A job's series are read again when its `version` has changed; without
 * one, each time. `onMissing` is called when a job turns out to be deleted.
 */
export function createOverlay(signal, onMissing) {
  const [getSeries, getAxis] = [revalidatingEach(signal), revalidatingEach(signal)];
  const notice = h("div");
  const known = new Map();
  let [entries, leading] = [null, ""];

  async function complete(entry, unit) {
    const { job, version } = entry;
    const last = known.get(job);
    if (!version || last?.version !== version || last.unit !== unit) {
      const [{ series }, axis] = await Promise.all([
        getSeries(job, jobPath(job, "/series")),
        unit === "iterations" ? null : getAxis(job, url(jobPath(job, "/axis"), { unit })),
      ]);
      known.set(job, { version, unit, series, axis });
    }
    return { ...entry, ...known.get(job) };
  }

  async function load() {
    if (!entries) return;
    const unit = board.settings.x;
    const all = await Promise.all(entries.map((entry) => complete(entry, unit)));
    const lacking = all.filter(({ series, axis }) => series.length && axis?.value.length === 0);
    const drawn = all.filter((entry) => !lacking.includes(entry));
    const names = lacking.map(({ label }) => label).join(", ");
    const { noun, lack } = UNITS[unit];
    render(notice, names && h("p.muted", `Left out, with no ${noun}s: ${names}. ${lack}`));
    const charts = plan(drawn, leading);
    const whenEmpty = names ? noAxis : noValues;
    board.show({ plan: () => charts, marks: NO_MARKS, hasRanks: false, whenEmpty });
  }

  const onRefusal = (error) => error.status === 404 && onMissing();
  const refresh = poll(
    signal,
    load,
    () => Infinity,
    (error) => (error.status === 404 ? onMissing() : showError(notice, error)),
  );
  const board = createBoard(signal, { hasAxes: true, onSettings: refresh, onRefusal });

  return {
    element: h("div.stack", notice, board.element),
    show(newEntries, newLeading = "loss") {
      [entries, leading] = [newEntries, newLeading];
      refresh();
    },
  };
}
