// What matters most about a sweep, and what the user can do to it.

import { send, sweepPath, url } from "../../core/api.js";
import { h } from "../../core/dom.js";
import * as format from "../../core/format.js";
import { canSteer } from "../../core/session.js";
import { dialog, field } from "../../ui/dialog.js";
import { heading, stat, valueCell, when } from "../../ui/job-parts.js";
import { byOwner } from "../../ui/owners.js";
import { steering } from "../steering.js";
import { metricTitle, trialLink, trialsProgress } from "./parts.js";

const WORDS = {
  noun: "sweep",
  list: "/sweeps",
  cancelling: "Its open trials stop for good, and no more start. To go on later, pause it instead.",
  deleting:
    "All its trials are removed, with their curves, logs and models. This cannot be undone.",
};

function edit(sweep) {
  const number = (value, props) =>
    h("input", { type: "number", min: 1, value: value ?? "", ...props });
  const trials = number(sweep.trials, { required: true });
  const parallel = number(sweep.parallel, {
    required: sweep.parallel !== null,
    placeholder: "As many as there is room for",
  });
  const changed = (input, before) =>
    input.value && input.valueAsNumber !== before ? input.valueAsNumber : null;
  return dialog({
    title: "Edit the sweep",
    body: [
      field(
        "Trials",
        trials,
        "More make a sweep that has succeeded go on from what it has learnt.",
      ),
      field("At once", parallel),
    ],
    confirm: "Save",
    action: () =>
      send("PATCH", sweepPath(sweep.id), {
        trials: changed(trials, sweep.trials),
        parallel: changed(parallel, sweep.parallel),
      }),
  });
}

function actions(sweep, refresh) {
  const { button, pauseOrResume, cancelOrDelete } = steering(sweep, sweepPath, WORDS, refresh);
  return [
    pauseOrResume,
    h("a.button", { key: "copy", href: url("/submit", { sweep: sweep.id }) }, "Copy"),
    sweep.state !== "cancelled" && canSteer(sweep) && button("Edit", edit),
    cancelOrDelete,
  ];
}

function facts({ id, owner, created_at: createdAt, config, parallel, state, reason }) {
  const { sampler, prune } = config.sweep;
  return [
    h("span.mono", id),
    h("span", "submitted ", when(createdAt), byOwner(owner)),
    h("span", `${sampler} search`, prune && `, ${prune.type} pruning`),
    parallel && h("span", `${format.count(parallel)} at once`),
    state !== "failed" && reason && h("span", reason),
  ];
}

const failure = ({ reason }) =>
  h(
    "section.failure.stack.tight",
    { key: "failure", "aria-label": "Failure" },
    h("h2", "Failed"),
    h("p.message", reason),
  );

export const header = (sweep, refresh) => [
  heading(sweep, [], facts(sweep), actions(sweep, refresh)),
  sweep.state === "failed" && failure(sweep),
  h(
    "dl.card.stats",
    h("div.stat.grow", h("dt", "trials"), h("dd", trialsProgress(sweep))),
    stat(
      `${sweep.mode === "max" ? "highest" : "lowest"} ${metricTitle(sweep)}`,
      valueCell(sweep.best?.value),
    ),
    sweep.best && stat("best", trialLink(sweep.best)),
    ["succeeded", "pruned", "failed", "cancelled"].map(
      (state) => sweep.counts[state] > 0 && stat(state, format.count(sweep.counts[state])),
    ),
  ),
];
