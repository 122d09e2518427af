// What the user can do to a job, in the states that allow it.

import { download, get, jobPath, send, url } from "../../core/api.js";
import { h } from "../../core/dom.js";
import { hasEnded } from "../../core/poll.js";
import { canSteer } from "../../core/session.js";
import { dialog, field } from "../../ui/dialog.js";
import { steering } from "../steering.js";
import { evaluate, predict } from "./apply.js";

const WORDS = {
  noun: "job",
  list: "/",
  cancelling:
    "It stops for good, and keeps its curves and checkpoints. To go on later, pause it instead.",
  deleting: "Its curves, logs, checkpoints and model are removed. This cannot be undone.",
};

const labelText = (job) =>
  Object.entries(job.labels)
    .map(([key, value]) => `${key}=${value}`)
    .join("\n");

function parseLabels(text) {
  const lines = text.split("\n").filter((line) => line.trim());
  return Object.fromEntries(
    lines.map((line) =>
      line
        .match(/^([^=]*)=?(.*)$/s)
        .slice(1)
        .map((part) => part.trim()),
    ),
  );
}

function edit(job) {
  const name = h("input", { value: job.name, maxlength: 200 });
  const labels = h("textarea", { value: labelText(job), rows: 3, spellcheck: "false" });
  const priority = h("input", { type: "number", required: true, value: job.priority });
  const scale = h("input", {
    type: "number",
    required: true,
    min: 0,
    step: "any",
    value: job.learning_rate_scale,
  });
  const canRun = !hasEnded(job) || job.state === "failed";
  // Only what was edited is sent, so that it cannot undo someone else's change.
  const changes = () => ({
    ...(name.value !== job.name && { name: name.value }),
    ...(labels.value !== labelText(job) && { labels: parseLabels(labels.value) }),
    ...(priority.valueAsNumber !== job.priority && { priority: priority.valueAsNumber }),
    ...(scale.valueAsNumber !== job.learning_rate_scale && {
      learning_rate_scale: scale.valueAsNumber,
    }),
  });
  return dialog({
    title: "Edit the job",
    body: [
      field("Name", name),
      field("Labels", labels, "One key=value on each line."),
      canRun &&
        field("Priority", priority, "A higher one runs first, and takes devices from lower ones."),
      canRun &&
        !job.config.script &&
        field(
          "Learning rate scale",
          scale,
          "Multiplies the learning rate from now on, on all ranks at once.",
        ),
    ],
    confirm: "Save",
    action: () => send("PATCH", jobPath(job.id), changes()),
  });
}

async function downloadModel(job) {
  const { checkpoints } = await get(jobPath(job.id, "/checkpoints"));
  if (!checkpoints.length)
    throw new Error("The job has no checkpoint, so there is no model to download.");
  await download(jobPath(job.id, "/model"));
}

async function downloadPredictions(job) {
  const { artifacts } = await get(jobPath(job.id, "/artifacts"));
  const file = artifacts.find(({ name }) => /^predictions\.\w+$/.test(name));
  if (!file) throw new Error("The job has no file of predictions. Look under Files.");
  await download(jobPath(job.id, `/artifacts/${file.name}`));
}

const editorLink = (label, title, query) =>
  h("a.button", { key: label, href: url("/submit", query), title }, label);

export function actions(job, refresh) {
  const { button, pauseOrResume, cancelOrDelete } = steering(job, jobPath, WORDS, refresh);
  const { operation, script, data } = job.config;
  const hasTrained = operation === "training" && (job.at !== null || job.state === "succeeded");
  const hasPredicted = operation === "inference" && job.state === "succeeded";
  return [
    pauseOrResume,
    hasPredicted && button("Download predictions", downloadPredictions, ".primary"),
    hasTrained && data && [button("Predict", predict), button("Evaluate", evaluate)],
    hasTrained && !script && button("Download model", downloadModel),
    hasTrained && editorLink("Fork", "Go on from a checkpoint as a new job", { fork: job.id }),
    editorLink("Copy", "Start a new job from this config", { copy: job.id }),
    canSteer(job) && button("Edit", edit),
    cancelOrDelete,
  ];
}
