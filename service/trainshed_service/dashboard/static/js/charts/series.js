// What the dashboard knows about series by their names.

export const isDuration = (name) => name.startsWith("time/");
export const isTiming = (name) => name === "samples_per_second" || isDuration(name);

/** Smoothing a schedule or a validation result would show values that never were. */
export const isNoisy = ({ name, operation }) =>
  operation === "training" && !/^(learning_rate|epoch_loss$)/.test(name);

const byName = new Intl.Collator("en", { numeric: true }).compare;

function importance({ name, operation }) {
  if (name === "loss") return 0;
  if (operation !== "training") return 1;
  if (name.startsWith("loss/")) return 2;
  if (name.startsWith("learning_rate")) return 3;
  return isTiming(name) ? 5 : 4;
}

/** The loss, then what validation measures, then the rest. */
export const inReadingOrder = (series) =>
  series.toSorted((a, b) => importance(a) - importance(b) || byName(a.name, b.name));
