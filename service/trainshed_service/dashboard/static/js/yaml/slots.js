// Finds the values of a config's text, so that one can be replaced and the rest left as written.

const pairs = (stop) =>
  new RegExp(String.raw`["']?([\w.-]+)["']?:(?:[ \t]+|$)("[^"]*"|'[^']*'|[^${stop}]*)`, "dg");
const [BLOCK_PAIRS, FLOW_PAIRS] = [pairs("\\n"), pairs(",{}[\\]")];
const IN_FLOW = /(?:^|[:-] )\s*[{[]|,\s*(?:$|"?\w+"?: )|\}\s*$/;
const COMMENT = /^((?:"[^"]*"|'[^']*'|[^#]|(?<=\S)#)*)(.*)$/;
const PROMPT = "# upload ";

const indentOf = (line) => line.search(/\S/);

/**
 * Each `key: value` with a plain value or none, as `{key, value, section, prompt}` and its place:
 * it begins `at` its key, and what follows the colon reaches from `start` to `end`. `section` is
 * its top-level key, and `prompt` a comment that asks for an upload.
 */
export function slotsIn(text) {
  const lines = text.split("\n");
  const slots = [];
  let [offset, section] = [0, null];
  lines.forEach((line, number) => {
    const [, code, comment] = line.match(COMMENT) ?? ["", line, ""];
    section = code.match(/^(\w+):/)?.[1] ?? section;
    for (const pair of code.matchAll(IN_FLOW.test(code) ? FLOW_PAIRS : BLOCK_PAIRS)) {
      const written = pair[2].trimEnd();
      const valueStart = pair.indices[2][0];
      const below = !written && lines.slice(number + 1).find((next) => /^\s*[^\s#]/.test(next));
      const opens = !written && /[{[]/.test(code[valueStart] ?? "");
      if (opens || (below && indentOf(below) > indentOf(line))) continue;
      const prompt = !written && comment.startsWith(PROMPT) ? comment.slice(2) : null;
      slots.push({
        key: pair[1],
        value: written.replace(/^(["'])(.*)\1$/, "$2"),
        section,
        prompt,
        at: offset + pair.index,
        start: offset + code.indexOf(":", pair.index) + 1,
        end: offset + (prompt ? line.length : valueStart + written.length),
        padding: !written && !prompt && comment ? " " : "",
        isQuoted: written.startsWith('"'),
      });
    }
    offset += line.length + 1;
  });
  return slots;
}

const PLAIN = /^[A-Za-z_][\w.-]*(?::\w+)?$/;

/** Write text as a slot's value. */
export function fill(editor, slot, text) {
  const isPlain = PLAIN.test(text) && !/^(?:true|false|null)$/i.test(text) && !slot.isQuoted;
  editor.put(slot, ` ${isPlain ? text : JSON.stringify(text)}${slot.padding}`);
}

/** A top-level key with all that is below it, from YAML that the service wrote. */
export const sectionOf = (yaml, key) =>
  yaml.match(new RegExp(String.raw`^${key}:.*\n(?: .*\n)*`, "m"))?.[0] ?? "";
