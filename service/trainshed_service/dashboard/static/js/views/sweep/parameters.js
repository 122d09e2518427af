// How a sweep's parameters go with its metric.

import { createParallel } from "../../charts/parallel.js";
import { categoryScale, numberScale } from "../../charts/scales.js";
import { revalidating, revalidatingEach, sweepPath, url } from "../../core/api.js";
import { h, render } from "../../core/dom.js";
import * as format from "../../core/format.js";
import { hasEnded, poll } from "../../core/poll.js";
import { meter, valueIn } from "../../ui/job-parts.js";
import { empty, showError } from "../../ui/notices.js";
import { table } from "../../ui/table.js";
import { parameterText, parameterTitle, trialColumns } from "./parts.js";

const MAX_PAGE = 1000;
const MAX_LISTED = 5;
const PACE_MS = 5000;
/** Values that spread by more than this factor get a logarithmic axis. */
const WIDE_SPREAD = 100;

/** Its result resolves to all pages of trials. Those whose trials have ended are read only once. */
function followTrials(id, signal) {
  const getPage = revalidatingEach(signal);
  let [settled, state] = [[], null];
  return async (sweep) => {
    if (sweep.state !== state) settled = []; // Resuming a failed sweep runs trials again.
    state = sweep.state;
    const pages = [...settled];
    while (pages.at(-1)?.cursor !== null) {
      const query = { after: pages.at(-1)?.cursor, limit: MAX_PAGE };
      const page = await getPage(pages.length, url(sweepPath(id, "/trials"), query));
      if (pages.length === settled.length && page.cursor && page.trials.every(hasEnded))
        settled.push(page);
      pages.push(page);
    }
    return pages;
  };
}

/** `ranked` are the trials that have a value, the best first. The best value is at the top. */
function axesOf({ config, metric }, ranked) {
  const { parameters } = config.sweep;
  const parameterAxis = ([path, { values, min, max, log }]) => ({
    title: parameterTitle(path, Object.keys(parameters)),
    hint: path,
    valueOf: (trial) => valueIn(trial.parameters, path),
    ...(values ? categoryScale(values, parameterText) : numberScale(min, max, log, parameterText)),
  });
  const [best, worst] = [ranked[0].value, ranked.at(-1).value];
  const log = best > 0 && worst > 0 && Math.max(best / worst, worst / best) > WIDE_SPREAD;
  const valueOf = (trial) => trial.value;
  const metricAxis = {
    title: metric,
    hint: metric,
    valueOf,
    ...numberScale(worst, best, log, format.value),
  };
  return [...Object.entries(parameters).map(parameterAxis), metricAxis];
}

function importanceCard({ importance, trials }) {
  const bar = ([path, share]) => [
    h("span.cut", { title: path }, path),
    meter(share, `Importance of ${path}`, "running"),
    h("span.muted", `${Math.round(share * 100)}%`),
  ];
  const shares = Object.entries(importance);
  return h(
    "section.card.panel.stack",
    { "aria-label": "Importance" },
    h("h2", "Which parameters matter"),
    shares.length > 0 && h("div.bars.shares", shares.map(bar)),
    h(
      "p.muted",
      shares.length
        ? `How far each one's values in the best trials differ from those in all, from ${format.plural(trials, "trial")}.`
        : "This takes more trials that have ended with a value.",
    ),
  );
}

export function parametersTab(root, signal, id) {
  const [getTrials, getImportance] = [followTrials(id, signal), revalidating(signal)];
  const [notice, list, importance] = [h("div"), h("div.stack.tight"), h("div")];
  let [sweep, shown] = [null, []];

  function listChosen(trials, total) {
    const count = format.plural(total, "trial");
    render(
      list,
      h(
        "p.muted",
        trials.length < total ? `${format.count(trials.length)} of ${count}` : count,
        " with a value, the best first.",
      ),
      trials.length > 0 &&
        table("Trials", trialColumns(sweep), trials.slice(0, MAX_LISTED), ({ number }) => number),
    );
  }

  const parallel = createParallel(listChosen, signal);

  async function drawTrials() {
    const pages = await getTrials(sweep);
    if (pages.every((page, index) => page === shown[index])) return;
    shown = pages;
    const sign = sweep.mode === "max" ? -1 : 1;
    const ranked = pages
      .flatMap((page) => page.trials)
      .filter(({ value }) => value !== null)
      .sort((a, b) => sign * (a.value - b.value));
    parallel.element.hidden = !ranked.length;
    render(notice, !ranked.length && empty("No trial has a value yet"));
    if (ranked.length) parallel.show(axesOf(sweep, ranked), ranked);
  }

  async function load() {
    if (!sweep) return;
    await drawTrials();
    render(importance, importanceCard(await getImportance(sweepPath(id, "/importance"))));
  }

  const refresh = poll(
    signal,
    load,
    () => (sweep && !hasEnded(sweep) ? PACE_MS : Infinity),
    (error) => showError(notice, error),
  );
  parallel.element.hidden = true;
  root.append(notice, parallel.element, list, importance);

  return (fresh) => {
    const changed = fresh.state !== sweep?.state;
    sweep = fresh;
    if (changed) refresh();
  };
}
