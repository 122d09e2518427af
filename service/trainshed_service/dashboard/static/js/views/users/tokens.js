// One user's tokens: the reader's own, or for an admin anybody's.

import { revalidating, send, url } from "../../core/api.js";
import { h, render } from "../../core/dom.js";
import * as format from "../../core/format.js";
import { poll } from "../../core/poll.js";
import { setTitle } from "../../core/router.js";
import { identity } from "../../core/session.js";
import { dialog, field } from "../../ui/dialog.js";
import { when } from "../../ui/job-parts.js";
import { actionButton, empty, showError } from "../../ui/notices.js";
import { table } from "../../ui/table.js";
import { showSecret } from "./secret.js";

const PACE_MS = 10_000;
const DAY_MS = 86_400_000;

async function create(user) {
  const name = h("input", { maxlength: 200, placeholder: "laptop" });
  const days = h("input", { type: "number", min: 1, max: 36_000, placeholder: "No end" });
  const end = () => (days.value ? new Date(Date.now() + days.valueAsNumber * DAY_MS) : null);
  let made = null;
  await dialog({
    title: "New token",
    body: [field("What it is for", name), field("Days until it expires", days)],
    confirm: "Make the token",
    action: async () => {
      made = await send("POST", "/v1/tokens", { user, name: name.value, expires_at: end() });
    },
  });
  if (made) await showSecret(user, made.token);
}

const revoke = ({ id, name }) =>
  dialog({
    title: `Revoke ${name || id}?`,
    body: h("p", "Whatever uses it is refused from now on, this page too if it does."),
    confirm: "Revoke the token",
    dismiss: "Keep it",
    danger: true,
    action: () => send("DELETE", `/v1/tokens/${id}`),
  });

function expiry({ expires_at: time }) {
  if (!time) return h("span.muted", "never");
  return new Date(time) > Date.now() ? format.dateTime(time) : h("span.bad", "expired");
}

export function tokensView(root, signal, parts) {
  const user = parts.name ? decodeURIComponent(parts.name) : identity.name;
  const [getTokens, list] = [revalidating(signal), h("div.stack")];
  const button = (label, action, kind) =>
    actionButton(label, () => action().finally(refresh), kind);
  const columns = [
    {
      title: "Token",
      kind: ".main",
      cell: ({ id, name }) => [h("b", name), h("div.sub", h("span.mono", id))],
    },
    { title: "Made", kind: ".number.wide", cell: (token) => when(token.created_at) },
    { title: "Expires", kind: ".number", cell: expiry },
    { title: "Actions", cell: (token) => button("Revoke", () => revoke(token), ".danger") },
  ];

  async function load() {
    const { tokens } = await getTokens(url("/v1/tokens", { user }));
    const none = empty("No tokens", h("p", "Make one for each machine or script."));
    render(list, tokens.length ? table("Tokens", columns, tokens, ({ id }) => id) : none);
  }

  const refresh = poll(
    signal,
    load,
    () => PACE_MS,
    (error) => showError(list, error),
  );
  const title = user === identity.name ? "Your tokens" : `${user}'s tokens`;
  const add = button("New token", () => create(user), ".primary");
  setTitle(title);
  root.append(h("div.row.apart", h("h1", title), add), list);
}
