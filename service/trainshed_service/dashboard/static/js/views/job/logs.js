// What the ranks printed, followed live.

import { get, jobPath, saveText, url } from "../../core/api.js";
import { colorOf } from "../../charts/traces.js";
import { h, render } from "../../core/dom.js";
import * as format from "../../core/format.js";
import { childOf, isActive, poll } from "../../core/poll.js";
import { params, setParams } from "../../core/router.js";
import { actionButton, showError } from "../../ui/notices.js";
import { followTimeline } from "./timeline.js";

const MAX_LINES = 2000;
const MAX_PAGE = 10_000;
const WAIT_SECONDS = 25;
const PACE_MS = 300;
const TERMINAL_CODE = /\x1b\[[0-?]*[ -/]*[@-~]/g;

const plain = (line) => line.text.replace(TERMINAL_CODE, "");
const lineRow = (line) =>
  h(
    "div.entry",
    h(
      "time",
      { title: `${format.dateTime(line.time)}, attempt ${line.attempt}` },
      format.clock(line.time),
    ),
    h(
      "span.rank",
      { style: { "--color": colorOf(line.rank + 2) }, title: `rank ${line.rank}` },
      line.rank,
    ),
    h("span.text", plain(line)),
  );

/** Its result says whether a line, which follows those before, is the first of a later attempt. */
function restartFinder() {
  let last = null;
  return ({ attempt }) => {
    const isRestart = last !== null && attempt > last;
    last = Math.max(last ?? 0, attempt);
    return isRestart;
  };
}

function restartText(attempt, timeline) {
  const restore = timeline.find((entry) => entry.kind === "restore" && entry.attempt === attempt);
  return `Restart: attempt ${attempt}${restore ? `, ${restore.reason}` : ""}`;
}

async function saveAll(id, rank, signal) {
  const [parts, isRestart] = [[], restartFinder()];
  const timeline = await followTimeline(id, signal)();
  const text = (line) =>
    (isRestart(line) ? `--- ${restartText(line.attempt, timeline)}\n` : "") +
    `${line.time} [rank ${line.rank}] ${plain(line)}\n`;
  for (let page = { more: true }; page.more;) {
    page = await get(
      url(jobPath(id, "/logs"), { rank, after: page.cursor, limit: MAX_PAGE }),
      signal,
    );
    parts.push(page.lines.map(text).join(""));
  }
  saveText(parts, `${id}.log`);
}

export function logsTab(root, signal, id) {
  const isAtEnd = () => output.scrollHeight - output.scrollTop - output.clientHeight < 8;
  const toEnd = () => follow.checked && (output.scrollTop = output.scrollHeight);
  const output = h("div.card.logs", {
    role: "log",
    "aria-label": "Logs",
    "aria-live": "off",
    tabindex: 0,
    onscroll: () => (follow.checked = isAtEnd()),
  });
  const follow = h("input", { type: "checkbox", checked: true, onchange: toEnd });
  const find = h("input", {
    type: "search",
    placeholder: "Filter these lines",
    "aria-label": "Filter these lines",
    oninput: () => sift(output.children),
  });
  const ranks = h("select", { "aria-label": "Rank", onchange: chooseRank });
  const note = h("div.muted");
  let rank = /^\d+$/.test(params().get("rank")) ? params().get("rank") : "";
  let active = false;
  let stream = null;
  let [isRestart, timeline] = [null, []];
  const getTimeline = followTimeline(id, signal);

  function sift(rows) {
    for (const row of [...rows].filter((each) => each.matches(".entry")))
      row.hidden = !row.lastChild.textContent.toLowerCase().includes(find.value.toLowerCase());
  }

  function show({ lines, dropped }, replaces) {
    if (replaces) isRestart = restartFinder();
    const rows = lines.flatMap((line) => [
      ...(isRestart(line) ? [h("div.restart", restartText(line.attempt, timeline))] : []),
      lineRow(line),
    ]);
    sift(rows);
    if (replaces) output.replaceChildren();
    output.append(...rows);
    while (output.childElementCount > MAX_LINES) output.firstChild.remove();
    toEnd();
    render(
      note,
      output.childElementCount === MAX_LINES &&
        `These are the last ${format.count(MAX_LINES)} lines; the download has them all. `,
      dropped > 0 &&
        `The oldest ${format.plural(dropped, "line")} went past the job's limit and are gone.`,
    );
  }

  function startStream() {
    stream?.controller.abort();
    const controller = childOf(signal);
    const ask = (query) =>
      get(url(jobPath(id, "/logs"), { rank, limit: MAX_LINES, ...query }), controller.signal);
    let after = null;
    const load = async () => {
      const next = after && (await ask({ after, wait: active ? WAIT_SECONDS : null }));
      // More is waiting than the page keeps, so skip to the end rather than trail behind.
      const page = !next || next.more ? await ask({ tail: MAX_LINES }) : next;
      const attempt = page.lines.at(-1)?.attempt;
      if (attempt > (timeline.at(-1)?.attempt ?? 0)) timeline = await getTimeline();
      controller.signal.throwIfAborted();
      show(page, page !== next);
      after = page.cursor;
    };
    stream = {
      controller,
      refresh: poll(
        controller.signal,
        load,
        () => (active ? PACE_MS : Infinity),
        (error) => showError(note, error),
      ),
    };
  }

  function chooseRank() {
    rank = ranks.value;
    setParams({ rank });
    startStream();
  }

  const save = actionButton("Download", () => saveAll(id, rank, signal), ".push");
  root.append(
    h("div.toolbar", ranks, find, h("label.toggle", follow, "Follow"), save),
    output,
    note,
  );

  return (job) => {
    const wasActive = active;
    active = isActive(job);
    if (!stream) {
      const option = (_, index) => h("option", { value: index }, `Rank ${index}`);
      ranks.append(
        h("option", { value: "" }, "All ranks"),
        ...Array.from({ length: job.config.devices.count }, option),
      );
      ranks.value = rank;
      startStream();
    } else if (!active || !wasActive) {
      stream.refresh();
    }
  };
}
