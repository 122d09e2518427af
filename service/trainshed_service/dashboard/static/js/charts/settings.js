// What all of a view's charts share. It lives in the address, so a link shows the same picture.

import { h } from "../core/dom.js";
import { debounce } from "../core/poll.js";
import { params, setParams } from "../core/router.js";
import { UNITS } from "./axes.js";

const DEFAULTS = {
  smoothing: 0.6,
  log: false,
  band: true,
  ranks: false,
  series: "",
  x: "iterations",
  start: null,
  end: null,
};
const LOOKS = ["smoothing", "log", "band"];
/** Browsers limit how often the address may change, and these would pass that. */
const RAPID = ["smoothing", "series"];
const MAX_SMOOTHING = 0.99;

/** The parameters that a job's tabs pass on to each other. */
export const LASTING_PARAMS = Object.keys(DEFAULTS).filter((key) => key !== "series");

function boundIn(text, unit) {
  const number = Math.max(0, Number.parseFloat(text));
  if (!Number.isSafeInteger(Math.round(number))) return null;
  return UNITS[unit].isWhole ? Math.round(number) : Number(number.toFixed(4));
}

function fromAddress(hasAxes) {
  const query = params();
  const flag = (name) => (query.has(name) ? query.get(name) === "1" : DEFAULTS[name]);
  const smoothing = Number.parseFloat(query.get("smoothing"));
  const x = hasAxes && Object.hasOwn(UNITS, query.get("x")) ? query.get("x") : DEFAULTS.x;
  return {
    smoothing: smoothing >= 0 ? Math.min(smoothing, MAX_SMOOTHING) : DEFAULTS.smoothing,
    log: flag("log"),
    band: flag("band"),
    ranks: flag("ranks"),
    series: query.get("series") ?? "",
    x,
    start: boundIn(query.get("start"), x),
    end: boundIn(query.get("end"), x),
  };
}

/** The settings and their toolbar. `onChange` is told whether the change takes other data. */
export function createSettings(onChange, signal, hasAxes) {
  const settings = { ...fromAddress(hasAxes), zoom };

  function writeAddress() {
    const asParam = (value) => (typeof value === "boolean" ? Number(value) : value);
    const entries = Object.entries(DEFAULTS).map(([key, usual]) => [
      key,
      settings[key] === usual ? null : asParam(settings[key]),
    ]);
    setParams(Object.fromEntries(entries));
  }
  const writeAddressSoon = debounce(writeAddress, 100, signal);

  function set(changes) {
    const keys = Object.keys(changes);
    Object.assign(settings, changes);
    if (keys.every((key) => RAPID.includes(key))) writeAddressSoon();
    else writeAddress();
    showValues();
    onChange(keys.some((key) => !LOOKS.includes(key)));
  }

  /** It leaves the boxes as they are typed, since the second bound may be still to come. */
  function setBounds(...texts) {
    const [start, end] = texts.map((text) => boundIn(text, settings.x));
    set(
      start !== null && end !== null && start > end ? { start: end, end: start } : { start, end },
    );
  }

  function zoom(start, end) {
    setBounds(start, end);
    showBounds();
  }

  function chooseAxis() {
    set({ x: axis.value, start: null, end: null });
    showBounds();
  }

  const toggle = (name, label, title) =>
    h(
      "label.toggle",
      { title },
      h("input", {
        type: "checkbox",
        checked: settings[name],
        onchange: (e) => set({ [name]: e.target.checked }),
      }),
      label,
    );
  const bound = (placeholder) =>
    h("input.bound", {
      type: "number",
      min: 0,
      step: "any",
      placeholder,
      onchange: () => setBounds(from.value, to.value),
    });

  const [from, to] = [bound("first"), bound("last")];
  const axis = h(
    "select",
    { "aria-label": "X axis", value: settings.x, onchange: chooseAxis },
    Object.entries(UNITS).map(([value, { label }]) => h("option", { value }, label)),
  );
  const reset = h("button", { type: "button", onclick: () => zoom(null, null) }, "Reset zoom");
  const amount = h("span.amount");
  const slider = h("input", {
    type: "range",
    min: 0,
    max: MAX_SMOOTHING,
    step: 0.01,
    value: settings.smoothing,
    oninput: () => set({ smoothing: slider.valueAsNumber }),
  });
  const ranks = toggle("ranks", "Each rank", "One line for each rank");
  const filter = h("input.push", {
    type: "search",
    placeholder: "Filter series",
    "aria-label": "Filter series",
    value: settings.series,
    oninput: () => set({ series: filter.value }),
  });

  function showBounds() {
    const { noun } = UNITS[settings.x];
    [from.value, to.value] = [settings.start ?? "", settings.end ?? ""];
    [from.ariaLabel, to.ariaLabel] = [`From ${noun}`, `To ${noun}`];
  }

  function showValues() {
    reset.hidden = settings.start === null && settings.end === null;
    amount.textContent = settings.smoothing.toFixed(2);
  }

  showBounds();
  showValues();
  const toolbar = h(
    "div.toolbar",
    h("label.toggle", "Smoothing", slider, amount),
    toggle("log", "Log scale"),
    toggle("band", "Min–max band", "The lowest and highest value behind each point"),
    ranks,
    h(
      "div.toggle.zoom",
      { title: "Drag over a chart to zoom, and double-click it to zoom out" },
      hasAxes ? axis : UNITS.iterations.label,
      from,
      "to",
      to,
      reset,
    ),
    filter,
  );
  return { settings, toolbar, offerRanks: (offered) => (ranks.hidden = !offered) };
}
