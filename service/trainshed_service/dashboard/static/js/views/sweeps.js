// The list of sweeps.

import { url } from "../core/api.js";
import { h, render } from "../core/dom.js";
import * as format from "../core/format.js";
import { paceOf, poll } from "../core/poll.js";
import { setTitle, sweepAddress } from "../core/router.js";
import { badge, nameCell, reasonNote, valueCell, when } from "../ui/job-parts.js";
import { createListing, LIST_PACE_MS } from "../ui/listing.js";
import { empty, showError } from "../ui/notices.js";
import { hasOwners, OWNER_COLUMN, ownerFilter } from "../ui/owners.js";
import { table } from "../ui/table.js";
import { metricTitle, trialsProgress } from "./sweep/parts.js";

const FILTERS = ["search", "state", "owner"];
const link = (sweep) => h("a.name", { href: sweepAddress(sweep.id) }, format.jobName(sweep));
const columns = (sweeps) => [
  {
    title: "Sweep",
    kind: ".main",
    cell: (sweep) => nameCell(link(sweep), sweep, [], reasonNote(sweep)),
  },
  hasOwners(sweeps) && OWNER_COLUMN,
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
  const listing = createListing("/v1/sweeps", FILTERS, null, signal, () => refresh());
  const [states, list] = [h("div.states", listing.stateButtons()), h("div.stack")];
  let sweeps = [];

  async function load() {
    const page = await listing.load();
    sweeps = page.sweeps;
    const none = page.total || listing.isFiltered() ? empty("No sweep matches") : noSweeps();
    render(states, listing.stateButtons());
    render(
      list,
      sweeps.length ? table("Sweeps", columns(sweeps), sweeps, (sweep) => sweep.id) : none,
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
    h("div.row", h("h1.cut", "Sweeps"), ownerFilter(listing), newSweep()),
    h("div.toolbar.filters", listing.searchBox(), states),
    list,
  );
}
