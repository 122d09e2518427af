// Where in a config an uploaded file belongs.

import { slotsIn } from "../../yaml/slots.js";

const DATA_KEYS = ["train", "validation", "predict", "images", "labels"];
const ARCHIVE = /\.(?:zip|tar|tgz|tar\.\w+)$/i;

export const isRef = (value) => value.startsWith("upload:");

/** A config in JSON has no sections that a line's start would show. */
const takesFile = ({ key, value, section }) =>
  isRef(value) ||
  (key === "code" && (section ?? key) === "code") ||
  (DATA_KEYS.includes(key) && (section ?? "data") === "data");

export const fileSlots = (text) => slotsIn(text).filter(takesFile);

const names = ({ value }, name) => value.split(/[/\\]/).at(-1) === name;

/** The slots that give the file's name or path. A script's own `path` lies inside `code`. */
export const slotsNaming = (text, name) =>
  slotsIn(text).filter(
    (slot) =>
      names(slot, name) &&
      !["name", "labels"].includes(slot.section) &&
      !(slot.section === "script" && slot.key === "path"),
  );

function suits({ key }, name) {
  const isPython = /\.py$/i.test(name);
  return key === "code" ? isPython || ARCHIVE.test(name) : !isPython;
}

/**
 * The slots that a file's ref goes into. None where that is in doubt, for the user to say.
 * `earlier` is the ref of the last file of this name. `batch` has the names and refs of the files
 * that came together with it, whose places it must not take.
 */
export function slotsFor(text, name, { cursor, earlier, batch }) {
  const isFree = (slot) => !batch.some((other) => names(slot, other));
  const isAtCursor = (slot) =>
    cursor !== null && slot.at <= cursor && cursor <= slot.end && (takesFile(slot) || !slot.value);
  const suitable = fileSlots(text).filter((slot) => isFree(slot) && suits(slot, name));
  const choices = [
    slotsNaming(text, name),
    slotsIn(text).filter((slot) => isFree(slot) && isAtCursor(slot)),
    suitable.filter(({ value }) => !value).slice(0, 1),
    fileSlots(text).filter(({ value }) => value === earlier),
    suitable.length === 1 ? suitable : [],
  ];
  return choices.find((slots) => slots.length) ?? [];
}
