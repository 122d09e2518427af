// Writes a config, checks it as it is typed, and submits it.

import { h, render } from "../../core/dom.js";
import * as format from "../../core/format.js";
import { debounce, once, poll } from "../../core/poll.js";
import { params, setTitle } from "../../core/router.js";
import { canWrite } from "../../core/session.js";
import { dryRun, isSweep, submitAndOpen } from "../../core/submission.js";
import { createEditor } from "../../ui/editor.js";
import { actionButton, empty, showError, toastError } from "../../ui/notices.js";
import { fill, slotsIn } from "../../yaml/slots.js";
import { createColumns, createFiles } from "./files.js";
import { firstText, STARTERS, withSweep } from "./starters.js";

const CHECK_AFTER_MS = 400;
/** A running job replaces its checkpoints, so a fork of it can go bad with no edit. */
const RECHECK_FORK_MS = 5000;

const problemsOf = (error) =>
  error.problem.errors?.length ? error.problem.errors : [{ message: error.message }];

function summaryOf({ config, trials, metric, mode }) {
  if (config.sweep) return [format.plural(trials, "trial"), `${mode}imising ${metric}`];
  const length = [
    config.epochs && format.plural(config.epochs, "epoch"),
    config.iterations && format.plural(config.iterations, "iteration"),
  ];
  return [
    config.script ? "script" : config.operation,
    config.operation === "training" && length.filter(Boolean).join(" or "),
    format.plural(config.devices.count, "device"),
  ];
}

const verdict = (preview) => [
  h("p.good", "✓ The config is valid"),
  h("p.muted", format.sentence(summaryOf(preview).filter(Boolean).join(" · "))),
];

function problemItem(editor, { field, message, line }) {
  const checkpoint =
    field === "init_from.checkpoint" &&
    slotsIn(editor.text()).find(({ key, value }) => key === "checkpoint" && value !== "latest");
  const button = (kind, label, onclick) => h(`button${kind}`, { type: "button", onclick }, label);
  return h(
    "li",
    line && button(".link", `Line ${line}`, () => editor.goTo(line)),
    field && h("code", field),
    h("div", message),
    checkpoint &&
      button(".remedy", "Use the latest checkpoint", () => fill(editor, checkpoint, "latest")),
  );
}

function compose(root, signal, text) {
  const draftName = `draft ${location.search}`;
  const status = h("div.stack.tight", { role: "status" });
  const heading = h("h1");

  const editor = createEditor(sessionStorage.getItem(draftName) ?? text, () => {
    sessionStorage.setItem(draftName, editor.text());
    render(status, h("p.muted", "Checking…"));
    describe();
    checkSoon();
  });
  const [files, columns] = [createFiles(editor, signal), createColumns(editor, signal)];

  function describe() {
    heading.textContent = isSweep(editor.text()) ? "Submit a sweep" : "Submit a job";
    addSweep.hidden = isSweep(editor.text());
    files.draw();
  }

  function showProblems(problems) {
    editor.showProblems(problems);
    const inOrder = problems.toSorted((a, b) => (a.line ?? 0) - (b.line ?? 0));
    render(
      status,
      h("p.bad", format.plural(problems.length, "problem")),
      h(
        "ul.problems",
        inOrder.map((problem) => problemItem(editor, problem)),
      ),
    );
  }

  async function check() {
    await columns.update();
    const text = editor.text();
    const prompt = slotsIn(text).find((slot) => slot.prompt)?.prompt;
    if (prompt)
      return render(
        status,
        h("p", `Next: ${prompt}.`),
        h("p.muted", "Or write a path on the workers, or a URL."),
      );
    try {
      const preview = await dryRun(text, signal);
      if (text !== editor.text()) return;
      editor.showProblems([]);
      render(status, verdict(preview));
    } catch (error) {
      if (!error.problem || error.isOutage) throw error;
      if (text === editor.text()) showProblems(problemsOf(error));
    }
  }

  async function submit() {
    try {
      await submitAndOpen(editor.text());
      sessionStorage.removeItem(draftName);
    } catch (error) {
      if (error.isOutage) throw error;
      showProblems(problemsOf(error));
    }
  }

  const pace = () => (editor.text().includes("init_from") ? RECHECK_FORK_MS : Infinity);
  const checkSoon = debounce(poll(signal, check, pace, toastError), CHECK_AFTER_MS, signal);
  const submitButton = actionButton("Submit", submit, ".primary");
  const rewriter = (label, rewrite) =>
    h("button", { type: "button", onclick: () => editor.replace(rewrite()) }, label);
  const addSweep = rewriter("Add a sweep", () => withSweep(editor.text()));

  root.addEventListener(
    "keydown",
    (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && submitButton.click(),
  );
  for (const type of ["dragover", "drop"]) {
    root.addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      if (type === "drop") files.take(event.dataTransfer.files);
    });
  }
  describe();
  root.replaceChildren(
    h(
      "div.row.apart",
      heading,
      h(
        "div.row.tight",
        h("span.muted", "Start from"),
        h(
          "div.segments",
          Object.entries(STARTERS).map(([name, text]) => rewriter(name, () => text)),
        ),
        addSweep,
      ),
    ),
    h(
      "div.compose",
      editor.element,
      h(
        "aside.stack",
        h(
          "section.card.panel.stack",
          h("h2", "Check"),
          status,
          h("div.row", submitButton, h("span.muted", "Ctrl+Enter")),
        ),
        columns.element,
        files.element,
      ),
    ),
  );
}

export function submitView(root, signal) {
  setTitle("Submit");
  if (!canWrite()) {
    const help = h("p", "To submit a job, log out and log in with a token that may.");
    render(root, empty("This token can only read", help));
    return;
  }
  const load = async () => compose(root, signal, await firstText(params(), signal));
  once(signal, load, (error) => showError(root, error));
}
