import { isTiming } from "../../charts/series.js";
import { h } from "../../core/dom.js";
import { hasEnded } from "../../core/poll.js";
import { empty } from "../../ui/notices.js";
import { seriesBoard } from "./series-board.js";

const scriptHelp = () =>
  h(
    "p",
    "A script's curves come from ",
    h("code", "trainshed.log"),
    ", from TensorBoard scalars, or from its printed lines by ",
    h("code", "script.metrics"),
    ".",
  );

function nothingLogged(job) {
  if (job.config.script) return empty("No values", scriptHelp());
  if (!hasEnded(job)) return empty("No values yet", h("p", "Curves appear with the first update."));
  const why =
    job.config.operation === "inference"
      ? "Its predictions are under Files."
      : "It ended before its first update.";
  return empty("This job logged no values", h("p", why));
}

export function curvesTab(root, signal, id) {
  const board = seriesBoard(id, signal, (name) => !isTiming(name));
  root.append(board.element);
  return (job) => board.update(() => nothingLogged(job));
}
