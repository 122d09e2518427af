// The pieces that describe a job, wherever it is shown.

import { url } from "../core/api.js";
import { h } from "../core/dom.js";
import * as format from "../core/format.js";
import { isActive } from "../core/poll.js";
import { jobAddress } from "../core/router.js";

export const badge = (state) => h("span.badge", { "data-state": state }, state);
export const swatch = (color, dash = "solid") =>
  h("span.swatch", { "data-dash": dash, style: { "--color": color } });
export const jobLink = (job) => h("a.name", { href: jobAddress(job.id) }, format.jobName(job));
export const when = (time) =>
  h("time", { datetime: time, title: format.dateTime(time) }, format.ago(time));
export const stat = (label, value) =>
  h("div.stat", h("dt", { title: label }, label), h("dd", value));

export const labels = (job) =>
  Object.entries(job.labels).map(([key, value]) =>
    h("a.chip", { href: url("/", { label: `${key}=${value}` }) }, value ? `${key}=${value}` : key),
  );

export function meter(share, label, state) {
  const props = {
    role: "progressbar",
    "aria-label": label,
    "aria-valuenow": Math.floor(share * 100),
  };
  return h(
    "div.meter",
    { ...props, "data-state": state },
    h("div", { style: { width: `${share * 100}%` } }),
  );
}

export function progress(job) {
  const hasMoved = job.at && Object.keys(job.latest).length > 0;
  if (job.progress === null) return h("span.muted", hasMoved ? format.place(job.at) : format.NONE);
  const left =
    isActive(job) &&
    job.eta_seconds !== null &&
    `${format.duration(Math.ceil(job.eta_seconds))} left`;
  return h(
    "div.progress",
    h("div.row.apart", h("span", format.percent(job.progress)), h("span.muted", left)),
    meter(job.progress, "Progress", job.state),
  );
}

/** A series' name with its operation. Training is the usual one, so it goes unsaid. */
export const seriesTitle = (operation, name) =>
  operation === "training" ? name : `${format.OPERATIONS[operation]} ${name}`;

/** A series' value, or null. Its name may be anything, `__proto__` too. */
export const valueIn = (values, name) =>
  values && Object.hasOwn(values, name) ? values[name] : null;

export function valueCell(value, isBest = false) {
  const kind = typeof value === "string" ? ".bad" : value == null ? ".muted" : "";
  const text = format.value(value);
  return isBest
    ? h("span.best", { title: "The best" }, h("span.unseen", "best: "), text)
    : h(`span${kind}`, text);
}

/** The metrics of these jobs' results: those that most have first, and the loss after others. */
export function resultMetrics(jobs) {
  const names = jobs.flatMap((job) => Object.keys(job.result?.metrics ?? {}));
  return [...Map.groupBy(names, (name) => name)]
    .sort(([a, as], [b, bs]) => bs.length - as.length || (a === "loss") - (b === "loss"))
    .map(([name]) => name);
}

/** Whether the job's model is its best checkpoint rather than its latest. */
export const keepsBest = ({ config }) =>
  Boolean(config.checkpoints.best) ||
  config.listeners.some(({ type }) => type === "early_stopping");

/** A name with its labels, over its id and `note`. */
export const nameCell = (link, { name, id }, chips, note) => [
  h("div.row.tight", link, chips),
  h("div.sub", name && h("span.mono", id), note),
];

/** Why a job, sweep or trial waits or has failed, or why a job has ended early. Else nothing. */
export function reasonNote({ state, reason, error, at, total_iterations: total }) {
  const text = error?.message ?? reason;
  const isEarly = at?.operation.startsWith("training") && at.iteration + 1 < total;
  const kind = { queued: "span", failed: "span.bad", succeeded: isEarly && "span" }[state];
  return kind && h(kind, { title: text }, text);
}

export const section = (title, ...body) => h("section.stack.tight", h("h2", title), body);

/** The top of a job's or a sweep's page. */
export const heading = (subject, chips, facts, actions) =>
  h(
    "div.row.apart.heading",
    h(
      "div.stack.tight",
      h("div.row", h("h1", format.jobName(subject)), badge(subject.state), chips),
      h("div.facts", facts),
    ),
    h("div.row.tight.actions.needs-write", actions),
  );
