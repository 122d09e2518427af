// Predicts or evaluates with a job's model, as a new job.

import { upload } from "../../core/api.js";
import { h, render } from "../../core/dom.js";
import * as format from "../../core/format.js";
import { submitAndOpen } from "../../core/submission.js";
import { dialog, field } from "../../ui/dialog.js";
import { meter } from "../../ui/job-parts.js";

const MAX_NAME = 200;
const KINDS = {
  table: "A CSV, TSV, JSON Lines or Parquet file with the columns that it was trained on.",
  npz: "A .npz file like the one that it was trained on.",
  idx: "An IDX file of images.",
  image_folder: "A zip or tar of images.",
  python: "A file for the job's data factory.",
};
const OPERATIONS = {
  inference: { verb: "predict", key: "predict" },
  evaluation: { verb: "evaluate", key: "validation" },
};

/** What the job would use if it were given no file, or null where it needs one. */
function fallbackOf({ config: { data } }, operation) {
  if (operation === "evaluation" && (data.validation || data.validation_fraction))
    return "its own validation data";
  if (operation === "inference" && data.predict) return "its own data.predict";
  return data.type === "python" ? "what its factory gives" : null;
}

async function apply(job, operation) {
  const { verb, key } = OPERATIONS[operation];
  const { type } = job.config.data;
  const fallback = fallbackOf(job, operation);
  const needsLabels = type === "idx" && operation === "evaluation";
  const [file, labels] = [h("input", { type: "file" }), h("input", { type: "file" })];
  const path = h("input", { spellcheck: "false" });
  const status = h("div");
  const closed = new AbortController();

  const onProgress = (share) => render(status, meter(share, "Upload", "running"));
  const send = ({ files }) => files[0] && upload(files[0], onProgress, closed.signal);

  async function action() {
    if (!file.value && !path.value.trim() && !fallback) throw new Error("Choose a file.");
    if (needsLabels && file.value && !labels.value) throw new Error("Choose the labels too.");
    const rows = (await send(file)) || path.value.trim();
    const value = rows && labels.value ? { images: rows, labels: await send(labels) } : rows;
    const config = {
      name: [...`${verb} ${format.jobName(job)}`].slice(0, MAX_NAME).join(""),
      operation,
      init_from: { job: job.id },
      ...(rows && { data: { [key]: value } }),
    };
    await submitAndOpen(JSON.stringify(config));
  }

  await dialog({
    title: `${format.sentence(verb)} with ${format.jobName(job)}`,
    body: [
      field("File", file, [KINDS[type], fallback && ` Without one, it uses ${fallback}.`]),
      needsLabels && field("Labels", labels, "The IDX file of their labels."),
      field("Or a path on the workers, or a URL", path),
      status,
    ],
    confirm: format.sentence(verb),
    action,
  });
  closed.abort();
}

export const predict = (job) => apply(job, "inference");
export const evaluate = (job) => apply(job, "evaluation");
