// The jobs that are ticked for comparing. They outlast filters, pages and views.

import { url } from "../core/api.js";
import { h } from "../core/dom.js";
import * as format from "../core/format.js";

export const MAX_COMPARED = 50;

export const selection = {
  get: () => JSON.parse(sessionStorage.getItem("selection") ?? "[]"),
  set: (ids) =>
    sessionStorage.setItem("selection", JSON.stringify([...new Set(ids)].slice(0, MAX_COMPARED))),
};

/** A box for each of the `rows`, under one for them all. `jobOf(row)` may lack an `id`. */
export function selectionColumn(rows, onChange, jobOf = (row) => row) {
  const chosen = selection.get();
  const isFull = chosen.length >= MAX_COMPARED;

  function box(label, ids) {
    const ticked = ids.filter((id) => chosen.includes(id));
    const checked = ticked.length === ids.length || (isFull && ticked.length > 0);
    const onchange = () => {
      selection.set(checked ? chosen.filter((id) => !ids.includes(id)) : [...chosen, ...ids]);
      onChange();
    };
    const disabled = isFull && !checked;
    return h("input", { type: "checkbox", "aria-label": label, checked, disabled, onchange });
  }

  const ids = rows.map((row) => jobOf(row).id).filter(Boolean);
  const cell = (row) =>
    jobOf(row).id && box(`Select ${format.jobName(jobOf(row))}`, [jobOf(row).id]);
  return { title: ids.length > 0 && box("Select all", ids), kind: ".pick", cell };
}

export function selectionTray(onChange) {
  const chosen = selection.get();
  const clear = () => {
    selection.set([]);
    onChange();
  };
  return (
    chosen.length > 0 && [
      h("span", `${format.plural(chosen.length, "job")} selected`),
      chosen.length === MAX_COMPARED && h("span.muted", "(the most)"),
      h("button", { type: "button", onclick: clear }, "Clear"),
      h("a.button.primary", { href: url("/compare", { job: chosen }) }, "Compare"),
    ]
  );
}
