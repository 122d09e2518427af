// Each epoch's mean loss and last validation, with the best of each and the job's model marked.

import { inReadingOrder, isTiming } from "../../charts/series.js";
import { get, jobPath, revalidating, url } from "../../core/api.js";
import { h, render } from "../../core/dom.js";
import * as format from "../../core/format.js";
import { keepsBest, seriesTitle, valueCell, valueIn } from "../../ui/job-parts.js";
import { empty } from "../../ui/notices.js";
import { table } from "../../ui/table.js";

const PAGE = 200;
/** A page has fewer epochs where it would have more cells than this. */
const MAX_CELLS = 20_000;

/** The first epoch with the best value. None where the series has no direction. */
function bestEpoch(epochs, valueOf, mode) {
  const scored = epochs.filter((epoch) => typeof valueOf(epoch) === "number");
  const sign = { min: -1, max: 1 }[mode];
  const better = (best, epoch) => (sign * (valueOf(epoch) - valueOf(best)) > 0 ? epoch : best);
  return sign && scored.length > 1 ? scored.reduce(better) : null;
}

function seriesColumns(epochs, modes) {
  const series = Object.keys(format.OPERATIONS).flatMap((operation) => {
    const names = new Set(epochs.flatMap((epoch) => Object.keys(epoch[operation] ?? {})));
    // Here the training `loss` is the epoch's mean already.
    return [...names]
      .filter((name) => name !== "epoch_loss" && !isTiming(name))
      .map((name) => ({ name, operation }));
  });
  return inReadingOrder(series).map(({ name, operation }) => {
    const valueOf = (epoch) => valueIn(epoch[operation], name);
    const mode =
      operation === "training" ? null : (valueIn(modes, name) ?? (name === "loss" && "min"));
    const best = bestEpoch(epochs, valueOf, mode);
    const title = seriesTitle(operation, name);
    const cell = (epoch) => valueCell(valueOf(epoch), epoch === best);
    return { title, hint: title, kind: ".number", cell };
  });
}

/** A trial may have lost its checkpoints. Its result still equals one of its validations. */
function modelEpoch({ result }, epochs, checkpoints) {
  const isResult = ({ training_validation: values }) =>
    Object.entries(result.metrics).every(([name, value]) => valueIn(values, name) === value);
  const kept = result && checkpoints.find(({ iteration }) => iteration === result.iteration);
  return (kept ?? (result && epochs.find(isResult)))?.epoch;
}

function epochColumn(job, model) {
  const title = `The job's model is of iteration ${format.count(job.result?.iteration ?? 0)}`;
  const mark = () =>
    h("span.badge", { "data-state": "succeeded", title }, keepsBest(job) ? "best model" : "model");
  const cell = ({ epoch }) =>
    h("div.row.tight.nowrap", format.count(epoch), epoch === model && mark());
  return { title: "Epoch", kind: ".pick.pinned", cell };
}

function noEpochs({ config }) {
  const help = config.data
    ? "Each epoch gets a row with its mean loss and its validation."
    : "Each epoch in which the job logs a validation gets a row.";
  return empty("No epochs yet", h("p", help));
}

export function epochsTab(root, signal, id) {
  const [getEpochs, getCheckpoints] = [revalidating(signal), revalidating(signal)];
  let [pages, shown, modes] = [1, null, {}];

  function draw() {
    const { job, epochs, model } = shown;
    if (!epochs.length) return render(root, noEpochs(job));
    const columns = [epochColumn(job, model), ...seriesColumns(epochs, modes)];
    const limit = pages * Math.min(PAGE, Math.ceil(MAX_CELLS / columns.length));
    const rows = epochs.filter(
      ({ epoch }, index) => index >= epochs.length - limit || epoch === model,
    );
    const onclick = () => {
      pages += 1;
      draw();
    };
    render(
      root,
      table("Epochs", columns, rows.reverse(), ({ epoch }) => epoch),
      epochs.length > limit &&
        h("div.footer", h("button", { type: "button", onclick }, "Show earlier epochs")),
    );
  }

  return async (job) => {
    const [{ epochs }, { checkpoints }] = await Promise.all([
      getEpochs(jobPath(id, "/epochs")),
      getCheckpoints(jobPath(id, "/checkpoints")),
    ]);
    if (job.result && !shown?.job.result) ({ modes } = await get(url("/v1/jobs", { id }), signal));
    const model = modelEpoch(job, epochs, checkpoints);
    const isSame = epochs === shown?.epochs && model === shown.model;
    shown = { job, epochs, model };
    if (!isSame) draw();
  };
}
