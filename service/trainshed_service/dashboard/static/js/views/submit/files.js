// The editor's files: uploading them, putting their refs in the config, and a table's columns.

import { get, upload } from "../../core/api.js";
import { h, render } from "../../core/dom.js";
import * as format from "../../core/format.js";
import { meter } from "../../ui/job-parts.js";
import { toastError } from "../../ui/notices.js";
import { fill, slotsIn } from "../../yaml/slots.js";
import { fileSlots, isRef, slotsFor, slotsNaming } from "./placing.js";

const CONFIG_FILE = /\.ya?ml$/i;
const WHOLE_REF = /^upload:([0-9a-f]{64})$/;
const MAX_COLUMNS = 200;

/** From the last to the first, so that each slot is still where it was found. */
function fillAll(editor, slots, ref) {
  for (const slot of slots.toReversed()) fill(editor, slot, ref);
}

function uploadRow(editor, { name, size, share, ref, problem }) {
  const slots = fileSlots(editor.text());
  const uses = slots.filter(({ value }) => value === ref).map(({ key }) => key);
  const offer = (slot) =>
    h("button", { type: "button", onclick: () => fill(editor, slot, ref) }, `Use as ${slot.key}`);
  return h(
    "div.progress",
    h("div.row.apart", h("b.cut", name), h("span.muted", format.bytes(size))),
    problem && h("p.problem", problem),
    !problem && !ref && meter(share, "Upload", "running"),
    ref && h("code.ref", ref),
    ref &&
      (uses.length
        ? h("span.muted", `Used as ${uses.join(" and ")}`)
        : h("div.row.tight", h("span.muted", "Not used yet"), slots.map(offer))),
  );
}

export function createFiles(editor, signal) {
  const list = h("div.stack");
  const uploads = [];
  const draw = () =>
    render(
      list,
      uploads.map((each) => uploadRow(editor, each)),
    );

  async function openConfig(file) {
    editor.replace(await file.text());
    for (const { name, ref } of uploads.toReversed())
      if (ref) fillAll(editor, slotsNaming(editor.text(), name), ref);
  }

  async function add(file, batch) {
    const { name, size } = file;
    const earlier = uploads.findLast((each) => each.name === name)?.ref;
    const [entry, cursor] = [{ name, size, share: 0 }, editor.cursor()];
    const onProgress = (share) => {
      entry.share = share;
      draw();
    };
    uploads.push(entry);
    try {
      entry.ref = await upload(file, onProgress, signal);
      const hints = { cursor: cursor === editor.cursor() ? cursor : null, earlier, batch };
      fillAll(editor, slotsFor(editor.text(), name, hints), entry.ref);
      batch.push(entry.ref);
    } catch (error) {
      entry.problem = error.message;
    }
    draw();
  }

  /** A config comes first, since it says where the others belong. */
  async function take(files) {
    const { configs = [], others = [] } = Object.groupBy(files, ({ name }) =>
      CONFIG_FILE.test(name) ? "configs" : "others",
    );
    picker.value = "";
    const batch = others.map(({ name }) => name);
    for (const file of configs) await openConfig(file).catch(toastError);
    for (const file of others) await add(file, batch);
  }

  const onchange = () => take(picker.files);
  const picker = h("input", { type: "file", multiple: true, hidden: true, onchange });
  const element = h(
    "section.card.panel.stack",
    h("h2", "Files"),
    h(
      "p.muted",
      "Drop data or code here. Its ref takes the place of its name, or of the file that the cursor is on. A YAML file replaces the config.",
    ),
    list,
    h(
      "div",
      h("button", { type: "button", onclick: () => picker.click() }, "Upload a file"),
      picker,
    ),
  );
  return { element, take, draw };
}

/** The columns of the config's uploaded table. A click on one makes it the target. */
export function createColumns(editor, signal) {
  const element = h("section.card.panel.stack.tight", { "aria-label": "Columns" });
  const known = new Map();
  const slotOf = (wanted) => slotsIn(editor.text()).find(wanted);
  const targetSlot = () => slotOf(({ key }) => key === "target");

  function chip(name) {
    const props = {
      type: "button",
      title: name,
      disabled: !targetSlot(),
      "aria-pressed": String(targetSlot()?.value.toLowerCase() === name.toLowerCase()),
      onclick: () => fill(editor, targetSlot(), name),
    };
    return h("button.chip", props, name);
  }

  async function update() {
    const isTable = slotOf(({ key, value }) => key === "type" && value === "table");
    const file = isTable && slotOf(({ key, value }) => key !== "code" && isRef(value));
    const sha256 = file?.value.match(WHOLE_REF)?.[1];
    if (sha256 && !known.has(sha256)) {
      // The config's check says what is wrong with a ref, or that the service is away.
      const answer = await get(`/v1/uploads/${sha256}/columns`, signal).catch(() => null);
      if (answer) known.set(sha256, answer.columns);
    }
    const columns = known.get(sha256) ?? [];
    const half = MAX_COLUMNS / 2; // The target is mostly at one end.
    render(
      element,
      columns.length > 0 && [
        h("h2", format.plural(columns.length, "column")),
        h("p.muted", "Choose the one to predict."),
        h(
          "div.row.tight.columns",
          columns.length > MAX_COLUMNS
            ? [columns.slice(0, half).map(chip), "…", columns.slice(-half).map(chip)]
            : columns.map(chip),
        ),
      ],
    );
  }

  return { element, update };
}
