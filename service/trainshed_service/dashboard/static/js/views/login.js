// Logging in, by the form or by a link.

import { call } from "../core/api.js";
import { h } from "../core/dom.js";
import { setTitle } from "../core/router.js";
import { logIn, logInThisTab, REFUSED, sharedToken, TOKEN_SHAPE } from "../core/session.js";
import { field } from "../ui/dialog.js";

/** "write" or "read", or null for a token that the service refuses. */
async function accessOf(token) {
  try {
    return TOKEN_SHAPE.test(token) ? (await call("/v1/whoami", { as: token })).access : null;
  } catch (error) {
    if (error.status === 401) return null;
    throw error;
  }
}

/** Says whether the token is good. It replaces other tabs' login only where theirs does less. */
export async function logInByLink(token) {
  const access = await accessOf(token);
  if (!access) return false;
  const held = sharedToken() && sharedToken() !== token && (await accessOf(sharedToken()));
  const isShared = !held || (held === "read" && access === "write");
  if (isShared) logIn(token);
  // A wall display stays one, whoever logs in beside it.
  if (!isShared || access === "read") logInThisTab(token);
  return true;
}

export function loginView(root, reason, onLoggedIn) {
  const input = h("input", { type: "password", required: true, autocomplete: "current-password" });
  const problem = h("p.problem", { role: "alert" }, reason);

  async function onsubmit(event) {
    event.preventDefault();
    const token = input.value.trim().replace(/^.*#token=/, ""); // The whole link will do too.
    try {
      if (!(await accessOf(token))) throw new Error(REFUSED);
      logIn(token);
      onLoggedIn();
    } catch (error) {
      problem.textContent = error.message;
    }
  }

  setTitle("Log in");
  root.replaceChildren(
    h(
      "form.card.login.stack",
      { onsubmit },
      h("h1", "Log in"),
      h(
        "p.muted",
        "Open the link that ",
        h("code", "trainshed dashboard"),
        " prints, or paste a token here.",
      ),
      field("Token", input, "With the read token you can watch, and change nothing."),
      problem,
      h("button.primary", "Log in"),
    ),
  );
  input.focus();
}
