// What a job was made from: its commit, inputs and packages.

import { download, jobPath, revalidating } from "../../core/api.js";
import { h, render } from "../../core/dom.js";
import * as format from "../../core/format.js";
import { section } from "../../ui/job-parts.js";
import { actionButton } from "../../ui/notices.js";
import { table } from "../../ui/table.js";

const SHORT_HASH = 12;
const PACKAGE_COLUMNS = [
  { title: "Package", kind: ".main.mono", cell: ([name]) => name },
  { title: "Version", kind: ".mono", cell: ([, version]) => version },
];

function commit(git) {
  if (!git) return h("p.muted", "None. It was not submitted from a git repository.");
  return h("p", h("code", git.commit), git.dirty ? " with uncommitted changes" : " (clean)");
}

function inputTable(id, inputs) {
  const downloadButton = (sha256) =>
    h(
      "span.needs-write",
      actionButton("Download", () => download(jobPath(id, `/inputs/${sha256}`))),
    );
  const columns = [
    { title: "Key", kind: ".mono.wide", cell: ({ field }) => field },
    { title: "Name", kind: ".main.mono", cell: ({ name }) => name },
    { title: "Size", kind: ".number.wide", cell: ({ size }) => format.bytes(size) },
    {
      title: "SHA-256",
      kind: ".mono.wide",
      cell: ({ sha256 }) => sha256 && h("span", { title: sha256 }, sha256.slice(0, SHORT_HASH)),
    },
    {
      title: "File",
      kind: ".number",
      cell: ({ uploaded, sha256 }) => uploaded && downloadButton(sha256),
    },
  ];
  return table("Inputs", columns, inputs, ({ field }) => field);
}

export function provenanceTab(root, signal, id) {
  const getProvenance = revalidating(signal);

  return async () => {
    const { git, inputs, packages } = await getProvenance(jobPath(id, "/provenance"));
    const versions = Object.entries(packages);
    render(
      root,
      section("Commit", commit(git)),
      section(
        "Inputs",
        inputs.length ? inputTable(id, inputs) : h("p.muted", "None so far."),
        h(
          "p.muted.needs-write",
          h("code", `trainshed download ${id} --inputs`),
          " saves a folder that runs this job again.",
        ),
      ),
      section(
        "Packages",
        versions.length
          ? table("Packages", PACKAGE_COLUMNS, versions, ([name]) => name)
          : h("p.muted", "They are recorded when the job runs."),
      ),
    );
  };
}
