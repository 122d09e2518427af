// The columns of a table of jobs, and the user's choice of them.
//
// A column's key is a name in `FACTS`, or `result.METRIC`, `latest.SERIES`, `config.PATH` or
// `label.KEY`. A choice is in the address, and is remembered for addresses that have none.

import { h } from "../core/dom.js";
import * as format from "../core/format.js";
import { isActive } from "../core/poll.js";
import { params, setParams } from "../core/router.js";
import { dialog } from "../ui/dialog.js";
import { badge, progress, resultMetrics, valueCell, valueIn, when } from "../ui/job-parts.js";
import { hasOwners, OWNER_COLUMN } from "../ui/owners.js";
import { compareSettings, settingsOf } from "../yaml/settings.js";

const MAX_USUAL_METRICS = 3;
const MAX_OFFERED = 500;
const FACTS = {
  owner: OWNER_COLUMN,
  state: {
    title: "State",
    kind: ".state",
    cell: (job) => [badge(job.state), isActive(job) && h("div.narrow", progress(job))],
  },
  progress: { title: "Progress", kind: ".wide", cell: progress },
  time: {
    title: "Time",
    hint: "How long it has held devices",
    kind: ".number",
    sort: "-run_seconds",
    cell: format.runTime,
  },
  submitted: {
    title: "Submitted",
    kind: ".number",
    sort: "-created_at",
    cell: (job) => when(job.created_at),
  },
  priority: { title: "Priority", kind: ".number", cell: (job) => job.priority },
  restarts: { title: "Restarts", kind: ".number", cell: (job) => job.restarts },
};

const textCell = (text) =>
  text == null ? h("span.muted", format.NONE) : h("span", { title: text }, format.cut(text, 40));

const FAMILIES = {
  result: (name, { best, modes }) => ({
    title: name,
    hint: `The ${name} of the job's model, in validation or evaluation`,
    kind: ".number",
    sort: `${valueIn(modes, name) === "min" ? "" : "-"}result.${name}`,
    cell: (job) => valueCell(valueIn(job.result?.metrics, name), valueIn(best, name) === job.id),
  }),
  latest: (name) => ({
    title: `training ${name}`,
    hint: "The newest value",
    kind: ".number",
    cell: (job) => valueCell(valueIn(job.latest.training, name)),
  }),
  config: (path) => ({
    title: path,
    hint: path,
    kind: ".setting",
    cell: (job) => textCell(settingsOf(job.config).get(path)),
  }),
  label: (key) => ({ title: key, cell: (job) => textCell(valueIn(job.labels, key)) }),
};

function columnOf(key, page) {
  const [, family, name] = key.match(/^(\w*)\.?(.*)$/s);
  if (Object.hasOwn(FACTS, key)) return FACTS[key];
  return Object.hasOwn(FAMILIES, family) ? FAMILIES[family](name, page) : null;
}

const keysIn = (family, names) => [...new Set(names)].map((name) => `${family}.${name}`);

/** The metric that the jobs are sorted by is always among them. */
function usualKeys(jobs) {
  const sorted = params()
    .get("sort")
    ?.match(/^-?result\.(.+)/s)?.[1];
  const metrics = resultMetrics(jobs).slice(0, MAX_USUAL_METRICS);
  return [
    ...(hasOwners(jobs) ? ["owner"] : []),
    "state",
    "progress",
    ...keysIn("result", sorted && !metrics.includes(sorted) ? [sorted, ...metrics] : metrics),
    ...(jobs.some((job) => valueIn(job.latest.training, "loss") !== null) ? ["latest.loss"] : []),
    "time",
    "submitted",
  ];
}

function offeredKeys(jobs, chosen) {
  const { paths, differing } = compareSettings(jobs.map((job) => job.config));
  const groups = {
    Job: Object.keys(FACTS),
    Results: keysIn("result", resultMetrics(jobs)),
    "Settings that differ": keysIn("config", differing),
    Labels: keysIn(
      "label",
      jobs.flatMap((job) => Object.keys(job.labels)),
    ),
    Training: keysIn(
      "latest",
      jobs.flatMap((job) => Object.keys(job.latest.training ?? {})),
    ),
    "Other settings": keysIn(
      "config",
      paths.filter((path) => !differing.includes(path)),
    ),
  };
  const all = Object.values(groups).flat();
  return { ...groups, "Not on this page": chosen.filter((key) => !all.includes(key)) };
}

/** Resolves once it closes. `onChoice` gets the keys, or none for the usual ones. */
function askForKeys(page, chosen, onChoice) {
  const keys = new Set(chosen);
  const box = (key) => {
    const onchange = ({ target }) => (target.checked ? keys.add(key) : keys.delete(key));
    const input = h("input", { type: "checkbox", checked: keys.has(key), onchange });
    return h("label.toggle", input, h("span.cut", columnOf(key, page).title));
  };
  const group = ([title, offered]) =>
    offered.length > 0 && h("fieldset", h("legend", title), offered.slice(0, MAX_OFFERED).map(box));
  const list = h("div.choices", Object.entries(offeredKeys(page.jobs, chosen)).map(group));
  const oninput = ({ target }) => {
    for (const label of list.querySelectorAll("label"))
      label.hidden = !label.textContent.toLowerCase().includes(target.value.toLowerCase());
  };
  const reset = ({ target }) => {
    keys.clear();
    target.form.requestSubmit();
  };
  return dialog({
    title: "Columns",
    body: [
      h(
        "div.row.nowrap",
        h("input.cut", {
          type: "search",
          "aria-label": "Find a column",
          placeholder: "Find a column",
          oninput,
        }),
        h("button", { type: "button", onclick: reset }, "Reset"),
      ),
      list,
    ],
    confirm: "Show these",
    action: () => onChoice([...keys]),
  });
}

/** `columns(page)` gives them for a page of jobs. `button` lets the user choose, then `onChange`. */
export function createColumnChoice(onChange) {
  let shown = null;

  function chosenKeys() {
    const linked = params().getAll("column");
    return linked.length ? linked : JSON.parse(localStorage.getItem("columns") ?? "[]");
  }

  function choose(keys) {
    localStorage.setItem("columns", JSON.stringify(keys));
    setParams({ column: keys });
    onChange();
  }

  function columns(page) {
    const chosen = chosenKeys().filter((key) => columnOf(key, page));
    shown = { page, keys: chosen.length ? chosen : usualKeys(page.jobs) };
    const all = shown.keys.map((key) => columnOf(key, page));
    // Of the usual columns, a narrow screen has room for the state and one number.
    const first = all.findIndex(({ kind }) => kind === ".number");
    const optional = (column) => ({ ...column, kind: `${column.kind}.wide` });
    return all.map((column, index) =>
      chosen.length || index <= first ? column : optional(column),
    );
  }

  const onclick = () => shown && askForKeys(shown.page, shown.keys, choose);
  return { columns, button: h("button", { type: "button", onclick }, "Columns") };
}
