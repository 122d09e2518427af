// Modal forms.

import { h } from "../core/dom.js";

/** Resolves once it closes. It stays open and shows the error where its `action`, if any, fails. */
export function dialog({ title, body, confirm, dismiss = "Close", danger = false, action }) {
  const problem = h("p.problem", { role: "alert" });
  const submit = h(danger ? "button.primary.danger" : "button.primary", confirm);
  const onsubmit = async (event) => {
    event.preventDefault();
    submit.disabled = true;
    try {
      await action();
      element.close();
    } catch (error) {
      problem.textContent = error.message;
      submit.disabled = false;
    }
  };
  const close = h("button", { type: "button", onclick: () => element.close() }, dismiss);
  const form = h(
    "form.stack",
    { onsubmit },
    h("h2", title),
    body,
    problem,
    h("div.row.end", close, action && submit),
  );
  const element = h("dialog", { "aria-label": title }, form);
  document.body.append(element);
  element.showModal();
  return new Promise((resolve) =>
    element.addEventListener("close", () => resolve(element.remove())),
  );
}

export const field = (label, input, hint) =>
  h("label.field", h("span", label), input, hint && h("small", hint));
