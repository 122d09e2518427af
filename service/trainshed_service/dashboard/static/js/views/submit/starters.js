// Configs to start from.

import { get, jobPath, sweepPath } from "../../core/api.js";
import { sectionOf, slotsIn } from "../../yaml/slots.js";

const MAX_NAME = 190;
/** What forks usually change. */
const FORKED_KEYS = ["script", "epochs", "iterations", "optimizer", "optimizers"];
const ENDING = `epochs: 10
batch_size: 64
optimizer:
  type: adam
  learning_rate: 1e-3
evaluators: [{type: accuracy}]
devices: {count: 1}
`;

export const STARTERS = {
  Table: `name: my-table
model: {type: mlp, hidden: [128, 64]}
data:
  type: table
  train: # upload a CSV, TSV or Parquet file
  target: label  # the column to predict
  validation_fraction: 0.2
${ENDING}`,
  Arrays: `name: my-arrays
model: {type: mlp, hidden: [512, 512]}
data:
  type: npz
  train: # upload a .npz file with the arrays x and y
  validation_fraction: 0.2
${ENDING}`,
  Images: `name: my-images
model: {type: cnn}
data:
  type: image_folder
  train: # upload a zip with one folder for each class
  size: 64
  validation_fraction: 0.2
${ENDING}`,
  "Own code": `name: my-model
code: # upload model.py, or a zip of a folder
model: {type: python, factory: "model:make_model"}
data: {type: python, factory: "model:make_data"}
${ENDING}`,
  Script: `name: my-script
code: # upload train.py, or a zip of a folder
script:
  path: train.py
  args: {lr: 1e-3}  # passed as --lr 0.001
devices: {count: 1}
`,
};

/** The config with a `sweep` key to start from. */
export function withSweep(text) {
  const slots = slotsIn(text);
  const isScript = slots.some(({ section }) => section === "script");
  const hasAccuracy = slots.some(({ key, value }) => key === "type" && value === "accuracy");
  return `${text.trimEnd()}
sweep:
  metric: ${hasAccuracy ? "accuracy" : "loss"}
  trials: 20
  prune: asha  # stops trials that fall behind; or median, none
  parameters:
    ${isScript ? "script.args.lr" : "optimizer.learning_rate"}: {min: 1e-4, max: 1e-1, log: true}
${isScript ? "" : "    batch_size: {values: [32, 64, 128]}\n"}`;
}

function nameLine({ name, id }, suffix) {
  const text = `${[...(name || id)].slice(0, MAX_NAME).join("")}-${suffix}`;
  return `name: ${/^\w[\w .-]*$/.test(text) ? text : JSON.stringify(text)}\n`;
}

const copyOf = (subject, yaml) =>
  nameLine(subject, "copy") + yaml.replace(sectionOf(yaml, "name"), "");

/** Without a `checkpoint`, it starts from the job's model. */
function forkOf(job, yaml, checkpoint) {
  const origin = [
    `job: ${job.id}`,
    /^\d+$/.test(checkpoint) && `checkpoint: ${checkpoint}`,
    !job.config.script && "weights_only: false",
  ];
  return [
    "# Every key that is left out comes from the other job.\n",
    nameLine(job, "fork"),
    `init_from: {${origin.filter(Boolean).join(", ")}}\n`,
    "\n# The fork counts on from the checkpoint, so raise the length to train further.\n",
    ...FORKED_KEYS.map((key) => sectionOf(yaml, key)),
  ].join("");
}

/** What the editor opens with, by the parameters of its address. */
export async function firstText(query, signal) {
  const [fork, copy, sweep] = ["fork", "copy", "sweep"].map((name) => query.get(name));
  if (sweep === "new") return withSweep(STARTERS.Table);
  if (!(fork || copy || sweep)) return STARTERS.Table;
  const path = sweep ? sweepPath(sweep) : jobPath(fork || copy);
  const [subject, yaml] = await Promise.all([get(path, signal), get(`${path}/config`, signal)]);
  return fork ? forkOf(subject, yaml, query.get("checkpoint")) : copyOf(subject, yaml);
}
