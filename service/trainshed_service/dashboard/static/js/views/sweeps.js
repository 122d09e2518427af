// The list of sweeps.

import { url } from "../core/api.js";
import { h, render } from "../core/dom.js";
import * as format from "../core/format.js";
import { paceOf, poll } from "../core/poll.js";
import { setTitle, sweepAddress } from "../core/router.js";
import { badge, nameCell, reasonNote, valueCell, when } from "../ui/job-parts.js";
import { createListing, LIST_PACE_MS } from "../ui/listing.js";
import { empty, showError } from "../ui/notices.js";
import { table } from "../ui/table.js";
import { metricTitle, trialsProgress } from "./sweep/parts.js";

const link = (sweep) => h("a.name", { href: sweepAddress(sweep.id) }, format.jobName(sweep));
const COLUMNS = [
  {
    title: "Sweep",
    kind: ".main",
    cell: (sweep) => nameCell(link(sweep), sweep, [], reasonNote(sweep)),
  },
  { title: "State", cell: (sweep) => [badge(sweep.state), h("div.narrow", trialsProgress(sweep))] },
  { title: "Trials", kind: ".wide", cell: trialsProgress },
  { title: "Metric", kind: ".wide", cell: metricTitle },
  { title: "Best", kind: ".number", cell: (sweep) => valueCell(sweep.best?.value) },
  { title: "Submitted", kind: ".number.wide", cell: (sweep) => when(sweep.created_at) },
];

const newSweep = () =>
  h("a.button.primary.needs-write", { href: url("/submit", { sweep: "new" }) }, "New sweep");
const noSweeps = () =>
  empty(
    "No sweeps yet",
    h(
      "p",
      "A sweep is a job's config with a ",
      h("code", "sweep"),
      " key. It tries other values at some of its keys, and finds the best.",
    ),
  );

export function sweepsView(root, signal) {
  const listing = createListing("/v1/sweeps", ["search", "state"], null, signal, () => refresh());
  const [states, list] = [h("div.states", listing.stateButtons()), h("div.stack")];
  let sweeps = [];

  async function load() {
    const page = await listing.load();
    sweeps = page.sweeps;
    const none = page.total || listing.isFiltered() ? empty("No sweep matches") : noSweeps();
    render(states, listing.stateButtons());
    render(
      list,
      sweeps.length ? table("Sweeps", COLUMNS, sweeps, (sweep) => sweep.id) : none,
      page.total > 0 && listing.pager(page, sweeps.length, "sweep"),
    );
  }

  const refresh = poll(
    signal,
    load,
    () => Math.min(paceOf(sweeps), LIST_PACE_MS),
    (error) => showError(list, error),
  );
  setTitle("Sweeps");
  root.append(
    h("div.row.apart", h("h1", "Sweeps"), newSweep()),
    h("div.toolbar.filters", listing.searchBox(), states),
    list,
  );
}
