import { h } from "../core/dom.js";

function heading({ title, hint, kind = "", sort }, sorting) {
  const props = { scope: "col", title: hint };
  if (!sort || !sorting) return h(`th${kind}`, props, title);
  const field = sort.replace(/^-/, "");
  const order = { [field]: "ascending", [`-${field}`]: "descending" }[sorting.current];
  const next = order ? (order === "ascending" ? `-${field}` : field) : sort;
  const button = h("button.sort", { type: "button", onclick: () => sorting.onSort(next) }, title);
  return h(`th${kind}`, { ...props, "aria-sort": order }, button);
}

/**
 * A column is `{title, cell(row), kind, hint, sort}`. `kind` is its classes: `.number` aligns
 * right, and `.wide` hides it on a narrow screen. With `sorting`, which is `{current, onSort}`, a
 * click on a title asks for its column's `sort`, and the next one for the reverse.
 */
export function table(label, columns, rows, keyOf = () => null, sorting = null) {
  const shown = columns.filter(Boolean);
  const cells = (row) => shown.map(({ cell, kind = "" }) => h(`td${kind}`, cell(row)));
  return h(
    "div.card.table",
    { role: "region", "aria-label": label, tabindex: 0 },
    h(
      "table",
      h(
        "thead",
        h(
          "tr",
          shown.map((column) => heading(column, sorting)),
        ),
      ),
      h(
        "tbody",
        rows.map((row) => h("tr", { key: keyOf(row) }, cells(row))),
      ),
    ),
  );
}
