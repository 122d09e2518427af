// The curves of a sweep's best trials, and of those that run now.

import { styleOf } from "../../charts/traces.js";
import { revalidatingEach, sweepPath, url } from "../../core/api.js";
import { h, render } from "../../core/dom.js";
import { hasEnded, isActive, poll } from "../../core/poll.js";
import { params, setParams } from "../../core/router.js";
import { showError } from "../../ui/notices.js";
import { createOverlay } from "../overlay.js";
import { metricTitle, trialName } from "./parts.js";

const SIZES = [5, 10, 20, 50];
const USUAL_SIZE = 10;
const MAX_RUNNING = 10;
const PACE_MS = 3000;

/** A trial keeps its look for as long as it is shown, and a newcomer takes the first free one. */
function assignLooks(trials, looks) {
  for (const number of looks.keys())
    if (!trials.some((trial) => trial.number === number)) looks.delete(number);
  for (const { number } of trials) {
    const taken = new Set(looks.values());
    if (!looks.has(number))
      looks.set(
        number,
        trials.findIndex((_, index) => !taken.has(index)),
      );
  }
}

export function curvesTab(root, signal, id) {
  const getTrials = revalidatingEach(signal);
  const overlay = createOverlay(signal, () => refresh());
  const notice = h("div");
  const looks = new Map();
  let [sweep, shown] = [null, []];

  async function load() {
    if (!sweep) return;
    const ask = (key, query) => getTrials(key, url(sweepPath(id, "/trials"), query));
    const pages = await Promise.all([
      ask("best", { sort: "best", limit: size.value }),
      ask("running", { state: "running", limit: MAX_RUNNING }),
    ]);
    const all = pages.flatMap((page) => page.trials).filter(({ job }) => job);
    if (pages.every((page, index) => page === shown[index]) && !all.some(isActive)) return;
    shown = pages;
    const trials = [...new Map(all.map((trial) => [trial.number, trial])).values()];
    assignLooks(trials, looks);
    const entry = (trial) => ({
      job: trial.job,
      label: trialName(trial),
      version: !isActive(trial) && `${trial.state} ${trial.iterations}`,
      ...styleOf(looks.get(trial.number)),
    });
    render(notice);
    overlay.show(trials.map(entry), metricTitle(sweep));
  }

  const refresh = poll(
    signal,
    load,
    () => (sweep && !hasEnded(sweep) ? PACE_MS : Infinity),
    (error) => showError(notice, error),
  );
  const onchange = () => {
    setParams({ best: size.value });
    refresh();
  };
  const size = h(
    "select",
    { value: SIZES.find((each) => each === Number(params().get("best"))) ?? USUAL_SIZE, onchange },
    SIZES.map((value) => h("option", { value }, value)),
  );
  root.append(
    h("label.toggle", "The best", size, "trials, and those that run"),
    notice,
    overlay.element,
  );

  return (fresh) => {
    const changed = fresh.state !== sweep?.state;
    sweep = fresh;
    if (changed) refresh();
  };
}
