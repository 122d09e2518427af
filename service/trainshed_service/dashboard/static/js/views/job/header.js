// What matters most about a job: its state, why it failed, and how far it is.

import { h } from "../../core/dom.js";
import * as format from "../../core/format.js";
import { isActive } from "../../core/poll.js";
import { jobAddress, sweepAddress } from "../../core/router.js";
import {
  heading,
  keepsBest,
  labels,
  progress,
  resultMetrics,
  seriesTitle,
  stat,
  valueCell,
  valueIn,
  when,
} from "../../ui/job-parts.js";
import { byOwner } from "../../ui/owners.js";
import { actions } from "./actions.js";

const MAX_METRICS = 4;

function failure({ id, error }) {
  const where = [
    error.rank !== null && `on rank ${error.rank}`,
    error.at && `at ${format.place(error.at)}`,
  ];
  return h(
    "section.failure.stack.tight",
    { key: "failure", "aria-label": "Failure" },
    h(
      "div.row.apart",
      h("h2", ["Failed", ...where.filter(Boolean)].join(" ")),
      h("a", { href: `${jobAddress(id)}/logs` }, "See the logs"),
    ),
    h("p.message", error.message),
    error.traceback &&
      h("details", h("summary", "Traceback"), h("pre", { tabindex: 0 }, error.traceback)),
  );
}

/** Epochs and iterations count from 0 here, as in the API and the logs. */
const outOf = (index, total) => [
  format.count(index),
  total > 1 && [" ", h("span.of", `of 0–${format.count(total - 1)}`)],
];

/** The scores of the job's model. Until it has any, those of the newest validation. */
function scores(job) {
  const operation = job.config.operation === "training" ? "training_validation" : "evaluation";
  if (!job.result) {
    const newest = Object.entries(job.latest[operation] ?? {}).slice(0, MAX_METRICS);
    return newest.map(([name, value]) =>
      stat(`latest ${seriesTitle(operation, name)}`, valueCell(value)),
    );
  }
  const { iteration, metrics } = job.result;
  const score = (name) => stat(seriesTitle(operation, name), valueCell(metrics[name]));
  return [
    resultMetrics([job]).slice(0, MAX_METRICS).map(score),
    stat(keepsBest(job) ? "best iteration" : "validated at", format.count(iteration)),
  ];
}

function stats(job) {
  const { at, config } = job;
  const trains = at && config.operation === "training";
  const epochs = config.iterations ? null : config.epochs; // With both, either may end the job.
  const [loss, speed] = ["loss", "samples_per_second"].map((name) =>
    valueIn(job.latest.training, name),
  );
  return h(
    "dl.card.stats",
    job.progress !== null && h("div.stat.grow", h("dt", "progress"), h("dd", progress(job))),
    scores(job),
    loss !== null && stat("training loss", valueCell(loss)),
    trains && stat("iteration", outOf(at.iteration, job.total_iterations)),
    trains && (config.data || at.epoch > 0) && stat("epoch", outOf(at.epoch, epochs)),
    isActive(job) && speed !== null && config.data && stat("samples / s", format.value(speed)),
    stat("time", format.runTime(job)),
    stat("devices", format.count(job.devices || config.devices.count)),
  );
}

function facts(job) {
  const origin = job.config.init_from?.job;
  return [
    h("span.mono", job.id),
    h("span", "submitted ", when(job.created_at), byOwner(job.owner)),
    job.sweep && h("span", "a trial of ", h("a", { href: sweepAddress(job.sweep) }, job.sweep)),
    origin && h("span", "from ", h("a", { href: jobAddress(origin) }, origin)),
    job.restarts > 0 &&
      h("span", `${job.restarts} of ${format.plural(job.config.max_restarts, "restart")} spent`),
    job.priority !== 0 && h("span", `priority ${job.priority}`),
    job.learning_rate_scale !== 1 && h("span", `learning rate × ${job.learning_rate_scale}`),
    !job.error && h("span", job.reason),
  ];
}

export const header = (job, refresh) => [
  heading(job, labels(job), facts(job), actions(job, refresh)),
  job.error && failure(job),
  stats(job),
];
