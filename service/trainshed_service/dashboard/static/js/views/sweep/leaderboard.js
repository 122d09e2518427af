// A sweep's trials, the best first.

import { sweepPath } from "../../core/api.js";
import { h, render } from "../../core/dom.js";
import { createListing, STATES } from "../../ui/listing.js";
import { empty, toastError } from "../../ui/notices.js";
import { table } from "../../ui/table.js";
import { selectionColumn, selectionTray } from "../selection.js";
import { trialColumns, trialName } from "./parts.js";

const { All, Running, Succeeded, Failed } = STATES;
const TRIAL_STATES = { All, Running, Succeeded, Pruned: ["pruned"], Failed };

const jobOf = (trial) => ({ id: trial.job, name: trialName(trial) });

export function leaderboardTab(root, signal, id) {
  const reload = () => update(sweep).catch(toastError);
  const listing = createListing(sweepPath(id, "/trials"), ["state"], "best", signal, reload);
  let [sweep, page] = [null, null];

  function draw() {
    const { trials, total } = page;
    const columns = [selectionColumn(trials, draw, jobOf), ...trialColumns(sweep)];
    const sorting = listing.sorting();
    if (sorting.current === "best") sorting.current = sweep.mode === "max" ? "-value" : "value";
    render(
      root,
      h("div.toolbar", listing.stateButtons(TRIAL_STATES)),
      h(
        "div.stack",
        trials.length
          ? table("Trials", columns, trials, ({ number }) => number, sorting)
          : empty(listing.isFiltered() ? "No trial matches" : "No trials yet"),
        total > 0 && listing.pager(page, trials.length, "trial"),
      ),
      h("div.tray", selectionTray(draw)),
    );
  }

  async function update(fresh) {
    sweep = fresh;
    page = await listing.load();
    draw();
  }

  return update;
}
