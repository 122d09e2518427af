// A YAML editor: a transparent textarea over a coloured copy of its text.

import { h, render } from "../core/dom.js";
import { highlight } from "../yaml/highlight.js";

/** Numbered and coloured lines. `problems` are `{line, message}`. */
export const codeLines = (text, problems = []) =>
  text.split("\n").map((line, index) => {
    const problem = problems.find((each) => each.line === index + 1);
    return h(
      problem ? "div.line.wrong" : "div.line",
      highlight(line),
      problem && h("span.lens", problem.message),
    );
  });

export function createEditor(text, onEdit) {
  let isCursorSet = false;
  const copy = h("div", { "aria-hidden": "true" });
  const area = h("textarea", {
    "aria-label": "Config",
    spellcheck: "false",
    autocapitalize: "off",
    autocomplete: "off",
    value: text,
    onclick: () => (isCursorSet = true),
    oninput() {
      isCursorSet = true;
      showProblems([]);
      onEdit();
    },
    onkeydown(event) {
      isCursorSet = true;
      if (event.key !== "Enter" || event.ctrlKey || event.metaKey || event.isComposing) return;
      event.preventDefault();
      const line = area.value.slice(0, area.selectionStart).split("\n").at(-1);
      insert(`\n${line.match(/^ */)[0]}${line.trimEnd().endsWith(":") ? "  " : ""}`);
    },
  });

  const showProblems = (problems) => render(copy, codeLines(area.value, problems));

  function select(start, end) {
    area.focus({ preventScroll: true });
    area.setSelectionRange(start, end);
  }

  function insert(newText, start = area.selectionStart, end = area.selectionEnd) {
    select(start, end);
    // The only way to change a textarea that the user can undo.
    document.execCommand("insertText", false, newText);
  }

  function put({ start, end }, newText) {
    insert(newText, start, end);
    isCursorSet = false;
  }

  function goTo(line) {
    const end = area.value.split("\n").slice(0, line).join("\n").length;
    select(end, end);
    copy.children[line - 1]?.scrollIntoView({ block: "nearest" });
  }

  showProblems([]);
  return {
    element: h("div.card.code.editor", copy, area),
    text: () => area.value,
    replace: (newText) => put({ start: 0, end: area.value.length }, newText),
    /** Where the user has put the cursor since the last `put`, if anywhere. */
    cursor: () => (isCursorSet ? area.selectionEnd : null),
    put,
    goTo,
    showProblems,
  };
}
