// Shows a new token, which the service will never give again.

import { h } from "../../core/dom.js";
import { dialog, field } from "../../ui/dialog.js";

const copyable = (value) =>
  h("input.mono", { value, readonly: true, onclick: ({ target }) => target.select() });

export const showSecret = (user, token) =>
  dialog({
    title: `A token for ${user}`,
    body: [
      h("p", "Copy it now. It is shown only this once."),
      field("Token", copyable(token), [
        "Give it to ",
        h("code", `trainshed login ${location.origin}`),
      ]),
      field("Login link", copyable(`${location.origin}/#token=${token}`), "It holds the token."),
    ],
    dismiss: "Done",
  });
