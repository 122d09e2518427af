// The list of jobs.

import { h, render } from "../core/dom.js";
import { paceOf, poll } from "../core/poll.js";
import { params, setTitle } from "../core/router.js";
import { jobLink, labels, nameCell, reasonNote } from "../ui/job-parts.js";
import { createListing, LIST_PACE_MS } from "../ui/listing.js";
import { empty, showError } from "../ui/notices.js";
import { ownerFilter } from "../ui/owners.js";
import { table } from "../ui/table.js";
import { createColumnChoice } from "./job-columns.js";
import { selectionColumn, selectionTray } from "./selection.js";

const FILTERS = ["search", "label", "state", "sweep", "owner"];
const NAME = {
  title: "Job",
  kind: ".main",
  sort: "name",
  cell: (job) => nameCell(jobLink(job), job, labels(job), reasonNote(job)),
};

const noMatch = () =>
  empty(
    "No job matches",
    h("p", "Try other words, or fewer filters."),
    h("a.button", { href: "/" }, "Clear the filters"),
  );
const noJobs = () =>
  empty(
    "No jobs yet",
    h(
      "p",
      "Write a config here, or run ",
      h("code", "trainshed submit config.yaml"),
      ". Jobs appear as they arrive.",
    ),
    h("a.button.primary.needs-write", { href: "/submit" }, "Submit a job"),
  );

/** A box for each label, since a label may hold any character that would separate two. */
function labelBoxes(listing) {
  const boxes = h("div.boxes");
  const add = (value) => {
    const name = boxes.childElementCount ? "Another label" : "Labels";
    boxes.append(listing.input(name, `${name.replace(/s$/, "")}: key=value`, value, toChanges));
  };
  function toChanges() {
    if (boxes.lastChild.value) add("");
    return { label: [...boxes.children].map((box) => box.value.trim()) };
  }
  [...params().getAll("label"), ""].forEach(add);
  return boxes;
}

function trialsToggle(listing) {
  const onchange = ({ target }) => listing.change({ sweep: target.checked ? "none" : null });
  const checked = params().get("sweep") === "none";
  return h("label.toggle", h("input", { type: "checkbox", checked, onchange }), "Hide trials");
}

export function jobsView(root, signal) {
  const listing = createListing("/v1/jobs", FILTERS, "-created_at", signal, () => refresh());
  const choice = createColumnChoice(draw);
  const [states, list, tray] = [h("div.states"), h("div.stack"), h("div.tray")];
  let page = null;

  function draw() {
    render(states, listing.stateButtons());
    if (!page) return;
    const { jobs, total } = page;
    const columns = [selectionColumn(jobs, draw), NAME, ...choice.columns(page)];
    render(
      list,
      jobs.length
        ? table("Jobs", columns, jobs, (job) => job.id, listing.sorting())
        : (total || listing.isFiltered() ? noMatch : noJobs)(),
      total > 0 && listing.pager(page, jobs.length, "job"),
    );
    render(tray, selectionTray(draw));
  }

  async function load() {
    page = await listing.load();
    draw();
  }

  const refresh = poll(
    signal,
    load,
    () => Math.min(paceOf(page.jobs), LIST_PACE_MS),
    (error) => showError(list, error),
  );
  setTitle("Jobs");
  draw();
  root.append(
    h("div.row", h("h1.cut", "Jobs"), ownerFilter(listing), trialsToggle(listing), choice.button),
    h("div.toolbar.filters", listing.searchBox(), labelBoxes(listing), states),
    list,
    tray,
  );
}
