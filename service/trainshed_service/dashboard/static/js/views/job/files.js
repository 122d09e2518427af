// What can be downloaded from a job.

import { download, get, jobPath, revalidating, url } from "../../core/api.js";
import { h, render } from "../../core/dom.js";
import * as format from "../../core/format.js";
import { dialog } from "../../ui/dialog.js";
import { keepsBest, section, valueCell, valueIn, when } from "../../ui/job-parts.js";
import { actionButton } from "../../ui/notices.js";
import { table } from "../../ui/table.js";

const MAX_ROWS = 500;
const MAX_METRICS = 4;
const HELP = {
  checkpoints: "A training job takes them as it goes, and one at its end.",
  artifacts: "Predictions appear here, and the files that listeners write to run.artifact_dir.",
};
const SCRIPT_HELP = {
  checkpoints: "A script takes them with trainshed.checkpoint.",
  artifacts: "The files that the script creates in its folder appear here.",
};

const downloadButton = (label, path) => actionButton(label, () => download(path));
const cutNote = (all, command) =>
  all.length > MAX_ROWS &&
  h(
    "p.muted",
    `These are ${MAX_ROWS} of ${format.count(all.length)}. `,
    h("code", command),
    " lists them all.",
  );

/** A script's checkpoint holds whatever files it saved. */
async function showSaved(id, iteration) {
  const path = jobPath(id, `/checkpoints/${iteration}/files`);
  const { files } = await get(path);
  const title = `Checkpoint ${format.count(iteration)}`;
  await dialog({ title, body: fileTable(title, path, files) });
}

function checkpointTable({ id, config }, checkpoints) {
  const model =
    (keepsBest({ config }) && checkpoints.find(({ best }) => best)) || checkpoints.at(-1);
  const mark = (text) => h("span.badge", { "data-state": "succeeded" }, text);
  const metrics = [
    ...new Set(checkpoints.flatMap((checkpoint) => Object.keys(checkpoint.metrics))),
  ];
  const actions = ({ iteration }) =>
    h(
      "div.row.tight.end.nowrap",
      config.script
        ? actionButton("Files", () => showSaved(id, iteration))
        : downloadButton("Download", url(jobPath(id, "/model"), { checkpoint: iteration })),
      h(
        "a.button.needs-write",
        { key: "fork", href: url("/submit", { fork: id, checkpoint: iteration }) },
        "Fork",
      ),
    );
  const columns = [
    {
      title: "Iteration",
      cell: ({ iteration, best }) =>
        h(
          "div.row.tight",
          format.count(iteration),
          best && mark("best"),
          iteration === model.iteration && mark("model"),
        ),
    },
    { title: "Epoch", kind: ".number.wide", cell: ({ epoch }) => format.count(epoch) },
    ...metrics.slice(0, MAX_METRICS).map((name) => ({
      title: name,
      kind: ".number.wide",
      cell: (row) => valueCell(valueIn(row.metrics, name)),
    })),
    { title: "Size", kind: ".number.wide", cell: ({ size }) => format.bytes(size) },
    { title: "Taken", kind: ".number.wide", cell: ({ time }) => when(time) },
    { title: "Model", kind: ".number", cell: actions },
  ];
  return table(
    "Checkpoints",
    columns,
    checkpoints.slice(-MAX_ROWS).reverse(),
    ({ iteration }) => iteration,
  );
}

function fileTable(label, folder, files) {
  const pathOf = (name) => `${folder}/${name.split("/").map(encodeURIComponent).join("/")}`;
  const columns = [
    { title: "Name", kind: ".main.mono", cell: ({ name }) => name },
    { title: "Size", kind: ".number", cell: ({ size }) => format.bytes(size) },
    {
      title: "File",
      kind: ".number",
      cell: ({ name }) => downloadButton("Download", pathOf(name)),
    },
  ];
  return table(label, columns, files.slice(0, MAX_ROWS), ({ name }) => name);
}

export function filesTab(root, signal, id) {
  const [getCheckpoints, getArtifacts] = [revalidating(signal), revalidating(signal)];
  const exportOf = (label, format) =>
    downloadButton(label, url(jobPath(id, "/events/export"), { format }));

  return async (job) => {
    const help = job.config.script ? SCRIPT_HELP : HELP;
    const [{ checkpoints }, { artifacts }] = await Promise.all([
      getCheckpoints(jobPath(id, "/checkpoints")),
      getArtifacts(jobPath(id, "/artifacts")),
    ]);
    render(
      root,
      section(
        "Checkpoints",
        checkpoints.length
          ? checkpointTable(job, checkpoints)
          : h("p.muted", `None. ${help.checkpoints}`),
        cutNote(checkpoints, `GET ${jobPath(id, "/checkpoints")}`),
      ),
      section(
        "Artifacts",
        artifacts.length
          ? fileTable("Artifacts", jobPath(id, "/artifacts"), artifacts)
          : h("p.muted", `None. ${help.artifacts}`),
        cutNote(artifacts, `GET ${jobPath(id, "/artifacts")}`),
      ),
      section(
        "Events",
        h("p.muted", "Every value that the job logged, each with its At."),
        h("div.row.tight", exportOf("CSV", "csv"), exportOf("Parquet", "parquet")),
      ),
    );
  };
}
