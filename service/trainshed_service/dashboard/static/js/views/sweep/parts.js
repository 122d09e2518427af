// The pieces that describe a sweep and its trials, wherever they are shown.

import { h } from "../../core/dom.js";
import * as format from "../../core/format.js";
import { sum } from "../../core/numbers.js";
import { hasEnded } from "../../core/poll.js";
import { jobAddress } from "../../core/router.js";
import { badge, meter, reasonNote, seriesTitle, valueCell, valueIn } from "../../ui/job-parts.js";
import { inline } from "../../yaml/settings.js";

export const metricTitle = ({ operation, metric }) => seriesTitle(operation, metric);
export const trialName = ({ number }) => `trial ${number}`;
export const trialLink = (trial) =>
  trial.job
    ? h("a.name", { href: jobAddress(trial.job) }, trialName(trial))
    : h("span.muted", trialName(trial));

const endedCount = ({ counts }) =>
  sum(Object.entries(counts).map(([state, count]) => (hasEnded({ state }) ? count : 0)));

export function trialsProgress(sweep) {
  const ended = endedCount(sweep);
  const running = sweep.counts.running + sweep.counts.starting;
  return h(
    "div.progress",
    h(
      "div.row.apart",
      h("span", `${format.count(ended)} of ${format.count(sweep.trials)}`),
      h("span.muted", running > 0 && `${format.count(running)} running`),
    ),
    meter(Math.min(ended / sweep.trials, 1), "Trials", sweep.state),
  );
}

/** Four digits of a drawn number; anything else as it was listed. */
export const parameterText = (value) =>
  typeof value === "number"
    ? String(Number.isInteger(value) ? value : Number(value.toPrecision(4)))
    : inline(value);

/** A parameter's last key, or as many of its keys as tell it from the others. */
export function parameterTitle(path, paths) {
  const keys = path.split(".");
  const tail = (length) => keys.slice(-length).join(".");
  const tells = (length) =>
    !/^(\d+|type)\b/.test(tail(length)) &&
    paths.every((other) => other === path || !`.${other}`.endsWith(`.${tail(length)}`));
  return tail(keys.findIndex((_, index) => tells(index + 1)) + 1 || keys.length);
}

export function trialColumns(sweep) {
  const paths = Object.keys(sweep.config.sweep.parameters);
  const parameter = (path) => ({
    title: parameterTitle(path, paths),
    hint: path,
    kind: ".setting",
    cell({ parameters }) {
      const value = valueIn(parameters, path);
      return h("span", { title: inline(value) }, format.cut(parameterText(value), 40));
    },
  });
  return [
    {
      title: "Trial",
      kind: ".trial",
      sort: "number",
      cell: (trial) => [trialLink(trial), h("div.sub", reasonNote(trial))],
    },
    {
      title: sweep.metric,
      hint: metricTitle(sweep),
      kind: ".number",
      sort: sweep.mode === "max" ? "-value" : "value",
      cell: ({ value, number }) => valueCell(value, number === sweep.best?.number),
    },
    { title: "State", cell: ({ state, reason }) => h("span", { title: reason }, badge(state)) },
    ...paths.map(parameter),
    { title: "Updates", kind: ".number.wide", cell: ({ iterations }) => format.count(iterations) },
    { title: "Time", kind: ".number.wide", cell: format.runTime },
  ];
}
