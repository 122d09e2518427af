// What happened to a job, and why.

import { get, jobPath, url } from "../../core/api.js";
import { h, render } from "../../core/dom.js";
import * as format from "../../core/format.js";
import { badge } from "../../ui/job-parts.js";
import { table } from "../../ui/table.js";

const MAX_ROWS = 1000;

/** Its result resolves to all entries so far: the same array while there are no new ones. */
export function followTimeline(id, signal) {
  let entries = [];
  let after = null;
  return async () => {
    for (let more = true; more;) {
      const page = await get(url(jobPath(id, "/timeline"), { after, limit: 1000 }), signal);
      if (page.timeline.length) entries = entries.concat(page.timeline);
      [after, more] = [page.cursor, page.more];
    }
    return entries;
  };
}

function why({ reason, traceback }) {
  if (!traceback) return reason;
  return h("details", h("summary", reason), h("pre.message", traceback));
}

const COLUMNS = [
  { title: "Time", kind: ".muted.time", cell: ({ time }) => format.dateTime(time) },
  { title: "What", cell: ({ kind, state }) => badge(state ?? kind) },
  { title: "Why", kind: ".main.message", cell: why },
  { title: "By", kind: ".wide", cell: ({ by }) => by },
  { title: "Attempt", kind: ".number.wide", cell: ({ attempt }) => attempt },
  { title: "Epoch", kind: ".number.wide", cell: ({ at }) => at && format.count(at.epoch) },
  { title: "Iteration", kind: ".number.wide", cell: ({ at }) => at && format.count(at.iteration) },
];

export function timelineTab(root, signal, id) {
  const getTimeline = followTimeline(id, signal);
  const list = h("div.stack");
  let entries = null;

  function draw() {
    const wanted = (entries ?? []).filter(
      ({ kind }) => kind !== "checkpoint" || withCheckpoints.checked,
    );
    render(
      list,
      table("Timeline", COLUMNS, wanted.slice(-MAX_ROWS).reverse()),
      wanted.length > MAX_ROWS &&
        h(
          "p.muted",
          `These are the newest ${format.count(MAX_ROWS)} of ${format.count(wanted.length)} entries.`,
        ),
    );
  }

  const withCheckpoints = h("input", { type: "checkbox", checked: true, onchange: draw });
  root.append(h("div.toolbar", h("label.toggle", withCheckpoints, "Checkpoints")), list);

  return async () => {
    const fresh = await getTimeline();
    if (fresh === entries) return;
    entries = fresh;
    draw();
  };
}
