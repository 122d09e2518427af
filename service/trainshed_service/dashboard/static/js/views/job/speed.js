// Where the time of an update goes, and which rank holds the others up.

import { isTiming } from "../../charts/series.js";
import { colorOf } from "../../charts/traces.js";
import { get, jobPath, url } from "../../core/api.js";
import { h, render } from "../../core/dom.js";
import * as format from "../../core/format.js";
import { median, sum } from "../../core/numbers.js";
import { isActive, poll } from "../../core/poll.js";
import { swatch } from "../../ui/job-parts.js";
import { empty, showError } from "../../ui/notices.js";
import { seriesBoard } from "./series-board.js";

const PHASES = [
  {
    name: "time/data",
    label: "waiting for data",
    color: colorOf(1),
    advice: "More loader processes (data.workers) may help.",
  },
  { name: "time/compute", label: "computing", color: colorOf(0), advice: "" },
  {
    name: "time/sync",
    label: "syncing",
    color: colorOf(4),
    advice: "A larger batch or fewer devices may help.",
  },
];
const MAX_RANKS = 64;
const POINTS = 50;
const PACE_MS = 10_000;
/** A rank is slow when the others wait for it for this share of an update. */
const SLOW_SHARE = 0.1;

/** Medians, so that warming up and the odd checkpoint do not colour the picture. */
async function typicalUpdate(id, rank, { start, end }, signal) {
  const ofPhase = async ({ name }) => {
    const { mean } = await get(
      url(jobPath(id, "/history"), {
        name,
        operation: "training",
        rank,
        points: POINTS,
        start,
        end,
      }),
      signal,
    );
    return median(mean.filter((value) => value !== null));
  };
  const seconds = await Promise.all(PHASES.map(ofPhase));
  const [data, , sync] = seconds;
  return { rank, seconds, total: sum(seconds), data, sync };
}

/** Whatever holds a rank up, the others wait for it, so it is the one that waits least. */
function slowRank(updates) {
  const [slowest, ...others] = updates.toSorted((a, b) => a.sync - b.sync);
  const usual = (key) => median(others.map((update) => update[key]));
  const lag = usual("sync") - slowest.sync;
  if (!others.length || lag <= SLOW_SHARE * usual("total")) return null;
  const cause =
    slowest.data - usual("data") > lag / 2
      ? "It waits for its data."
      : "Its device is slower or shared, or a listener takes the time.";
  return { rank: slowest.rank, lag, cause };
}

/** Where all ranks mostly wait, the network is what is slow. */
function networkAdvice(updates, { sync }) {
  if (updates.length < 2 || !updates.every((update) => update.sync > update.total / 2)) return null;
  return sync?.every_iterations > 1
    ? "The network is slow for this model: raise sync.every_iterations."
    : "The network is slow for this model: set sync.every_iterations to exchange less often.";
}

function findings(updates, slow, config) {
  const totals = PHASES.map((_, index) => sum(updates.map(({ seconds }) => seconds[index])));
  const most = Math.max(...totals);
  const { label, advice } = PHASES[totals.indexOf(most)];
  const time = format.duration(sum(totals) / updates.length);
  return h(
    "p",
    `A typical update takes ${time}, ${format.percent(most / sum(totals))} of it ${label}. `,
    slow
      ? h(
          "b",
          `Rank ${slow.rank} is slow: the others wait ${format.duration(slow.lag)} for it in each update. `,
        )
      : [
          updates.length > 1 && "No rank holds the others up. ",
          networkAdvice(updates, config) ?? advice,
        ],
    slow?.cause,
  );
}

function breakdown(updates, rankCount, config) {
  const slow = slowRank(updates);
  const longest = Math.max(...updates.map(({ total }) => total));
  const segment = (seconds, index) => {
    const { label, color } = PHASES[index];
    const style = { width: `${(seconds / longest) * 100}%`, "--color": color };
    return h(
      "div",
      { style, title: `${label}: ${format.duration(seconds)}` },
      h("span", format.duration(seconds)),
    );
  };
  const row = ({ rank, seconds, total }) => [
    h(rank === slow?.rank ? "b.bad" : "span", `rank ${rank}`),
    h("div.bar", seconds.map(segment)),
    h("span.muted", format.duration(total)),
  ];
  return h(
    "section.card.panel.stack",
    h(
      "div.row.apart",
      h("h2", "Where the time goes"),
      h(
        "div.legend",
        PHASES.map(({ label, color }) => h("span", swatch(color), label)),
      ),
    ),
    findings(updates, slow, config),
    h("div.bars", updates.map(row)),
    rankCount > MAX_RANKS &&
      h("p.muted", `These are the first ${MAX_RANKS} of ${format.count(rankCount)} ranks.`),
  );
}

const noTimings = ({ config }) =>
  config.script
    ? empty("No timings", h("p", "A script runs its own loop, which Trainshed does not time."))
    : empty(
        "No timings yet",
        h("p", "The ", h("code", "timing"), " listener logs them while the job trains."),
      );

export function speedTab(root, signal, id) {
  const summary = h("div");
  const board = seriesBoard(id, signal, isTiming, () => measure());
  let [ranks, active, config] = [[], false, null];

  async function load() {
    const all = await Promise.all(
      ranks.slice(0, MAX_RANKS).map((rank) => typicalUpdate(id, rank, board.settings, signal)),
    );
    const updates = all.filter(({ total }) => total > 0);
    render(summary, updates.length > 0 && breakdown(updates, ranks.length, config));
  }

  // It takes three requests for each rank, so it keeps a slower pace than the charts.
  const measure = poll(
    signal,
    load,
    () => (active ? PACE_MS : Infinity),
    (error) => showError(summary, error),
  );
  root.append(summary, board.element);

  return async (job) => {
    const series = await board.update(() => noTimings(job));
    const timed =
      series.find(({ name, operation }) => name === "time/compute" && operation === "training")
        ?.ranks ?? [];
    const changed = timed.length !== ranks.length || active !== isActive(job);
    [ranks, active, config] = [timed, isActive(job), job.config];
    if (changed) measure();
  };
}
