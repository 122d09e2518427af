// The charts of one job's series, with its timeline's marks.

import { createBoard } from "../../charts/board.js";
import { inReadingOrder, isNoisy } from "../../charts/series.js";
import { colorOf, styleOf } from "../../charts/traces.js";
import { jobPath, revalidating } from "../../core/api.js";
import * as format from "../../core/format.js";
import { followTimeline } from "./timeline.js";

const MAX_RANK_LINES = 16;
const OPERATION_ORDER = Object.keys(format.OPERATIONS);
const MARK_KINDS = { checkpoint: "checkpoint", restore: "restart", change: "change" };

function marksOf(entries) {
  const marked = entries.filter(({ kind, at }) => kind in MARK_KINDS && (at || kind === "restore"));
  return marked.map(({ kind, at, attempt, reason }) => ({
    kind: MARK_KINDS[kind],
    x: at?.iteration ?? 0,
    text:
      kind === "restore"
        ? `attempt ${attempt}: ${reason}`
        : `${reason}, at ${format.count(at.iteration)}`,
  }));
}

function curvesOf(job, series, eachRank) {
  const { name, operation } = series;
  const common = { job, name, operation, noisy: isNoisy(series) };
  const label = format.OPERATIONS[operation];
  const whole = {
    ...common,
    label,
    color: colorOf(OPERATION_ORDER.indexOf(operation)),
    band: true,
  };
  if (!eachRank || series.ranks.length < 2) return [whole];
  const prefix = operation === "training" ? "" : `${label}, `;
  const ofRank = (rank) => ({
    ...common,
    rank,
    label: `${prefix}rank ${rank}`,
    ...styleOf(rank + 2),
  });
  return [whole, ...series.ranks.slice(0, MAX_RANK_LINES).map(ofRank)];
}

/** `update(whenEmpty)` resolves to the series that `includes` chose. */
export function seriesBoard(id, signal, includes, onSettings) {
  const board = createBoard(signal, { onSettings });
  const getSeries = revalidating(signal);
  const getTimeline = followTimeline(id, signal);
  let [entries, marks] = [null, []];

  async function update(whenEmpty) {
    const [list, timeline] = await Promise.all([getSeries(jobPath(id, "/series")), getTimeline()]);
    if (timeline !== entries) [entries, marks] = [timeline, marksOf(timeline)];
    const series = list.series.filter(({ name }) => includes(name));
    const plan = ({ ranks }) =>
      [...Map.groupBy(inReadingOrder(series), ({ name }) => name)].map(([name, group]) => ({
        title: name,
        large: name === "loss",
        curves: group.flatMap((one) => curvesOf(id, one, ranks)),
      }));
    board.show({ plan, marks, hasRanks: series.some(({ ranks }) => ranks.length > 1), whenEmpty });
    return series;
  }

  return { ...board, update };
}
