// What the page says when there is nothing to show, or something went wrong.

import { h, render } from "../core/dom.js";

const TOAST_MS = 8000;

export const empty = (title, ...help) => h("div.card.empty", h("h2", title), help);

export const refused = (error) =>
  empty(
    error.status === 404 ? "Not found" : "The service refused the request",
    h("p", error.message),
    h("a.button", { href: "/" }, "All jobs"),
  );

export const showError = (root, error) => render(root, refused(error));

export function toast(text) {
  const element = h("div.toast", { onclick: () => element.remove() }, text);
  document.getElementById("toasts").append(element);
  setTimeout(() => element.remove(), TOAST_MS);
}

export const toastError = (error) => error.name === "AbortError" || toast(error.message);

/** A button for an action that can fail. It ignores clicks while the action runs. */
export function actionButton(label, action, kind = "") {
  const onclick = async ({ currentTarget: button }) => {
    if (button.ariaBusy) return;
    button.ariaBusy = "true";
    await Promise.resolve(action()).catch(toastError);
    button.ariaBusy = null;
  };
  return h(`button${kind}`, { type: "button", key: label, onclick }, label);
}

/**
 * The first click of a double click may put another control under the pointer: Pause in place of
 * Resume, or a dialog's button. That one must not get the second click.
 */
export function ignoreStrayClicks() {
  let first = null;
  const onclick = (event) => {
    const control = event.target.closest("a, button");
    const name = control && (control.ariaLabel ?? control.textContent);
    if (event.detail < 2) first = name;
    else if (control && name !== first) {
      event.preventDefault();
      event.stopPropagation();
    }
  };
  addEventListener("click", onclick, { capture: true });
}
