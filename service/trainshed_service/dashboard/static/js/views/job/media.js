// The images and texts that a job has logged, each series with a slider over its iterations.

import { get, jobPath, revalidating, url } from "../../core/api.js";
import { h, render } from "../../core/dom.js";
import * as format from "../../core/format.js";
import { childOf, poll } from "../../core/poll.js";
import { seriesTitle } from "../../ui/job-parts.js";
import { actionButton, empty } from "../../ui/notices.js";

const PAGE = 12;
const MAX_PAGE = 10_000;
/** Of one iteration. */
const MAX_ITEMS = 64;

/** Its result resolves to the items so far, in a list for each iteration. */
function followItems(id, { name, operation, kind }, signal) {
  let [items, after, attempt] = [[], null, null];
  return async (job) => {
    // A restart removes what was logged after its checkpoint.
    if (attempt !== `${job.attempt} ${job.state}`) [items, after] = [[], null];
    attempt = `${job.attempt} ${job.state}`;
    for (let more = true; more;) {
      const query = { name, operation, after, limit: MAX_PAGE };
      const page = await get(url(jobPath(id, "/media/items"), query), signal);
      items = items.concat(page.items.filter((item) => item.kind === kind));
      [after, more] = [page.cursor, page.more];
    }
    const steps = Map.groupBy(items, ({ at }) => at.iteration);
    return [...steps].sort(([a], [b]) => a - b).map(([, step]) => step);
  };
}

function itemFigure({ id, kind, caption, at }, content, title, showsRank) {
  const words = [showsRank && `rank ${at.rank}`, caption].filter(Boolean).join(": ");
  return h(
    "figure",
    { key: id },
    kind === "image"
      ? h("img", { src: content, alt: caption || `${title} at iteration ${at.iteration}` })
      : h("pre.message", { tabindex: 0 }, content),
    words && h("figcaption.muted", words),
  );
}

/** At its right end, the slider follows a running job. */
function createCard(id, series, signal) {
  const title = seriesTitle(series.operation, series.name);
  const getSteps = followItems(id, series, signal);
  const [place, gallery] = [h("span.muted.place"), h(`div.gallery.${series.kind}`)];
  let [steps, version, shown, objectUrls] = [[], null, null, []];

  const release = () => objectUrls.forEach((address) => URL.revokeObjectURL(address));
  const contentOf = (item) => get(jobPath(id, `/media/items/${item.id}`), signal);

  async function show() {
    const step = steps[slider.valueAsNumber] ?? [];
    const items = step.slice(0, MAX_ITEMS);
    const wanted = step.map((item) => item.id).join();
    if (wanted === shown) return;
    const contents = await Promise.all(items.map(contentOf));
    release();
    objectUrls = series.kind === "image" ? contents.map((blob) => URL.createObjectURL(blob)) : [];
    const showsRank = items.some(({ at }) => at.rank > 0);
    render(
      gallery,
      items.map((item, i) => itemFigure(item, objectUrls[i] ?? contents[i], title, showsRank)),
      step.length > MAX_ITEMS && h("p.muted", `and ${format.count(step.length - MAX_ITEMS)} more`),
    );
    place.textContent = slider.ariaValueText = step.length ? format.place(step[0].at) : "";
    shown = wanted;
  }

  const onRefusal = (error) => render(gallery, h("p.problem", error.message));
  const refresh = poll(signal, show, () => Infinity, onRefusal);
  const slider = h("input", {
    type: "range",
    max: 0,
    "aria-label": `Iteration of ${title}`,
    oninput: refresh,
  });
  signal.addEventListener("abort", release);

  return {
    element: h(
      "section.card.panel.stack.media",
      { "aria-label": title },
      h("div.row.apart", h("h3", title), place),
      h("div", slider),
      gallery,
    ),
    async update(job, { count }) {
      const fresh = `${job.attempt} ${job.state} ${count}`;
      if (fresh === version) return;
      steps = await getSteps(job);
      const follows = slider.value === slider.max;
      slider.max = Math.max(0, steps.length - 1);
      if (follows) slider.value = slider.max;
      slider.disabled = steps.length < 2;
      version = fresh;
      refresh();
    },
  };
}

function nothingLogged({ config }) {
  const owner = config.script ? "trainshed" : "run";
  return empty(
    "No images or texts",
    h(
      "p",
      `What ${config.script ? "the script" : "a listener or a step"} logs with `,
      h("code", `${owner}.log_image`),
      " and ",
      h("code", `${owner}.log_text`),
      " appears here.",
    ),
  );
}

export function mediaTab(root, signal, id) {
  const getSeries = revalidating(signal);
  const [grid, footer] = [h("div.charts.top-aligned"), h("div.footer")];
  const cards = new Map();
  let limit = PAGE;
  root.append(grid, footer);

  async function update(job) {
    const { series } = await getSeries(jobPath(id, "/media"));
    const keyOf = ({ name, operation, kind }) => `${kind} ${operation} ${name}`;
    const shown = new Map(series.slice(0, limit).map((each) => [keyOf(each), each]));
    for (const [key, { controller, element }] of cards) {
      if (shown.has(key)) continue;
      controller.abort();
      element.remove();
      cards.delete(key);
    }
    for (const [key, each] of shown) {
      if (cards.has(key)) continue;
      const controller = childOf(signal);
      cards.set(key, { controller, ...createCard(id, each, controller.signal) });
      grid.append(cards.get(key).element);
    }
    const showMore = () => {
      limit += PAGE;
      return update(job);
    };
    render(
      footer,
      !series.length && nothingLogged(job),
      series.length > limit && actionButton("Show more", showMore),
    );
    await Promise.all([...shown].map(([key, each]) => cards.get(key).update(job, each)));
  }

  return update;
}
