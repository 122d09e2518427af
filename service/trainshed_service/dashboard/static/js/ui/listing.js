// What long lists share: filters, order and pages, all kept in the address.

import { revalidating, url } from "../core/api.js";
import { h } from "../core/dom.js";
import * as format from "../core/format.js";
import { debounce } from "../core/poll.js";
import { addressWith, params, setParams } from "../core/router.js";

export const PAGE = 50;
/** A list is polled at least this often, since new entries may arrive. */
export const LIST_PACE_MS = 3000;
export const STATES = {
  All: [],
  Running: ["starting", "running"],
  Queued: ["queued"],
  Paused: ["paused"],
  Succeeded: ["succeeded"],
  Failed: ["failed"],
  Cancelled: ["cancelled"],
};

const FIRST_PAGE = { after: null, before: null };
const TYPING_MS = 200;

/** `filters` names the parameters that go to `path`. `refresh` is called when one has changed. */
export function createListing(path, filters, usualSort, signal, refresh) {
  const getPage = revalidating(signal);
  const sort = () => params().get("sort") ?? usualSort;

  function change(changes) {
    setParams({ ...changes, ...FIRST_PAGE });
    refresh();
  }

  function load() {
    const asked = [...filters, "after", "before"].map((name) => [name, params().getAll(name)]);
    return getPage(url(path, { ...Object.fromEntries(asked), sort: sort(), limit: PAGE }));
  }

  /** A text box. `toChanges` gives the parameters for what is typed in it. */
  function input(label, placeholder, value, toChanges) {
    const oninput = debounce(() => change(toChanges(element.value.trim())), TYPING_MS, signal);
    const props = { type: "search", "aria-label": label, placeholder, value, oninput };
    const element = h("input", props);
    return element;
  }

  function stateButtons(states = STATES) {
    const chosen = params().getAll("state").join();
    const button = ([label, state]) => {
      const props = { "aria-pressed": String(chosen === state.join()) };
      return h("button", { ...props, type: "button", onclick: () => change({ state }) }, label);
    };
    const group = { role: "group", "aria-label": "State" };
    return h("div.segments", group, Object.entries(states).map(button));
  }

  /** The total, and links to the pages around the `shown` entries. */
  function pager({ total, offset, previous, cursor }, shown, noun) {
    const isByAge = !sort() || sort() === "-created_at";
    const names = isByAge ? ["Newest", "Newer", "Older"] : ["First", "Previous", "Next"];
    const links = [offset > 0 && {}, previous && { before: previous }, cursor && { after: cursor }];
    const part = shown > 0 && shown < total;
    return h(
      "nav.row.tight",
      { "aria-label": "Pages" },
      h(
        "span.muted.cut",
        part && `${format.count(offset + 1)}–${format.count(offset + shown)} of `,
        format.plural(total, noun),
      ),
      links.map(
        (page, index) =>
          page && h("a.button", { href: addressWith({ ...FIRST_PAGE, ...page }) }, names[index]),
      ),
    );
  }

  return {
    load,
    change,
    input,
    stateButtons,
    pager,
    searchBox: () =>
      input("Search", "Search name or id", params().get("search") ?? "", (search) => ({ search })),
    sorting: () => ({ current: sort(), onSort: (next) => change({ sort: next }) }),
    isFiltered: () => filters.some((name) => params().has(name)),
  };
}
