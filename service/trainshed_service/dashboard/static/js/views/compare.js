// Several jobs' results and curves, and how their configs differ.

import { styleOf } from "../charts/traces.js";
import { revalidating, url } from "../core/api.js";
import { h, render } from "../core/dom.js";
import * as format from "../core/format.js";
import { isActive, paceOf, poll } from "../core/poll.js";
import { addressWith, navigate, params, setParams, setTitle } from "../core/router.js";
import { jobLink, swatch } from "../ui/job-parts.js";
import { empty, showError } from "../ui/notices.js";
import { table } from "../ui/table.js";
import { compareSettings, settingsOf } from "../yaml/settings.js";
import { createColumnChoice } from "./job-columns.js";
import { createOverlay } from "./overlay.js";
import { MAX_COMPARED, selection } from "./selection.js";

/** A longer list starts folded, so that the curves stay in sight. */
const MAX_OPEN_DIFFERENCES = 5;
/** With more running jobs than this, the view polls that much less often. */
const JOBS_AT_FULL_PACE = 4;
const SLOWEST_PACE_MS = 5000;
/** As much of a name as a legend shows. */
const NAME_LENGTH = 28;

/** Each job's colour, and its id as a `tag` where its name alone would not tell it apart. */
function looksOf(jobs, ids) {
  const short = (job) => format.cut(format.jobName(job), NAME_LENGTH);
  const look = (job) => {
    const isAlike = jobs.some((other) => other !== job && short(other) === short(job));
    const label = isAlike ? `${short(job)} ${job.id}` : format.jobName(job);
    return [job.id, { label, tag: isAlike && job.id, ...styleOf(ids.indexOf(job.id)) }];
  };
  return new Map(jobs.map(look));
}

const jobTitle = (job, { color, dash, tag }) => [
  h("span.row.tight.nowrap", swatch(color, dash), jobLink(job)),
  tag && h("div.sub", h("span.mono", tag)),
];

function differences(jobs, looks) {
  const { differing } = compareSettings(jobs.map((job) => job.config));
  if (!differing.length)
    return h("p.muted", "Apart from their names and labels, the configs are the same.");
  const column = (job) => ({
    title: jobTitle(job, looks.get(job.id)),
    kind: ".setting",
    cell: (path) => settingsOf(job.config).get(path) ?? h("span.muted", format.NONE),
  });
  const columns = [{ title: "Setting", kind: ".mono", cell: (path) => path }, ...jobs.map(column)];
  return h(
    "details.differences",
    { open: differing.length <= MAX_OPEN_DIFFERENCES },
    h("summary", format.plural(differing.length, "config difference")),
    table("Config differences", columns, differing, (path) => path),
  );
}

export function compareView(root, signal) {
  const ids = [...new Set(params().getAll("job"))].slice(0, MAX_COMPARED);
  const getPage = revalidating(signal);
  const [top, changes] = [h("div.stack.compared"), h("section.stack")];
  const choice = createColumnChoice(draw);
  const overlay = createOverlay(signal, () => refresh());
  let [page, jobs, looks] = [null, [], null];

  const without = (job) => addressWith({ job: ids.filter((id) => id !== job.id) });
  const removal = (job) => {
    const props = { "aria-label": `Remove ${looks.get(job.id).label}` };
    return h(
      "button.quiet",
      { ...props, type: "button", onclick: () => navigate(without(job)) },
      "✕",
    );
  };

  function onSort(sort) {
    setParams({ sort });
    refresh();
  }

  function draw() {
    const missing = ids.filter((id) => !looks.has(id));
    const columns = [
      {
        title: "Job",
        kind: ".main",
        sort: "name",
        cell: (job) => jobTitle(job, looks.get(job.id)),
      },
      ...choice.columns(page),
      { title: h("span.unseen", "Remove"), kind: ".pick", cell: removal },
    ];
    const sorting = { current: params().get("sort"), onSort };
    render(
      top,
      missing.length > 0 &&
        h("p.problem", `There is no job ${missing.join(", ")}. It may have been deleted.`),
      jobs.length
        ? table("Compared jobs", columns, jobs, (job) => job.id, sorting)
        : empty("Nothing to compare", h("p", "Tick some jobs in the list, then choose Compare.")),
    );
    render(changes, jobs.length > 1 && differences(jobs, looks));
  }

  async function load() {
    const sort = params().get("sort");
    const fresh = ids.length ? await getPage(url("/v1/jobs", { id: ids, sort })) : { jobs: [] };
    if (fresh === page && !jobs.some(isActive)) return;
    page = fresh;
    const asListed = page.jobs.toSorted((a, b) => ids.indexOf(a.id) - ids.indexOf(b.id));
    [jobs, looks] = [sort ? page.jobs : asListed, looksOf(page.jobs, ids)];
    selection.set(asListed.map((job) => job.id));
    draw();
    const version = (job) => !isActive(job) && `${job.state} ${job.attempt}`;
    overlay.element.hidden = !jobs.length;
    overlay.show(
      asListed.map((job) => ({ job: job.id, version: version(job), ...looks.get(job.id) })),
    );
  }

  const pace = () =>
    Math.min(paceOf(jobs), SLOWEST_PACE_MS) *
    Math.max(1, jobs.filter(isActive).length / JOBS_AT_FULL_PACE);
  const refresh = poll(signal, load, pace, (error) => showError(top, error));
  setTitle("Compare");
  root.append(
    h(
      "div.row.tight",
      h("h1.cut", "Compare"),
      choice.button,
      h("a.button", { href: "/" }, "Add jobs"),
    ),
    top,
    changes,
    overlay.element,
  );
}
