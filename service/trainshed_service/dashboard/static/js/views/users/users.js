// Everybody's device-hours and limits. An admin also adds, changes and removes users here.

import { revalidating, send, url } from "../../core/api.js";
import { h, render } from "../../core/dom.js";
import * as format from "../../core/format.js";
import { poll } from "../../core/poll.js";
import { setTitle } from "../../core/router.js";
import { identity, READ_TOKEN_USER, SERVICE_USER } from "../../core/session.js";
import { dialog, field } from "../../ui/dialog.js";
import { actionButton, showError } from "../../ui/notices.js";
import { table } from "../../ui/table.js";
import { showSecret } from "./secret.js";

const PACE_MS = 5000;
const ROLES = {
  viewer: "viewer: reads everything",
  member: "member: also submits, and steers their own",
  admin: "admin: may do everything",
};
const NEW_USER = { role: "member", max_devices: null, max_priority: 0 };

const userPath = (name) => `/v1/users/${encodeURIComponent(name)}`;
const limit = (number) => number ?? h("span.muted", format.NONE);
const hours = (number) =>
  number.toLocaleString("en-US", { minimumFractionDigits: 2, maximumFractionDigits: 2 });

/** The fields of a role and limits. `changes()` gives only what was edited. */
function settingsForm(user) {
  const option = ([value, text]) => h("option", { value, selected: value === user.role }, text);
  const role = h("select", Object.entries(ROLES).map(option));
  const number = (value, min) =>
    h("input", { type: "number", min, value: value ?? "", placeholder: "No limit" });
  const [devices, priority] = [number(user.max_devices, 0), number(user.max_priority)];
  const read = (input) => (input.value ? input.valueAsNumber : null);
  const values = () => ({
    role: role.value,
    max_devices: read(devices),
    max_priority: read(priority),
  });
  if (user === NEW_USER) {
    role.onchange = () => (priority.value = role.value === "member" ? NEW_USER.max_priority : "");
  }
  return {
    values,
    fields: [
      field("Role", role),
      field("Max devices", devices, "The most that their jobs hold at once."),
      field("Max priority", priority, "With no limit, they can preempt anybody."),
    ],
    changes: () => Object.fromEntries(Object.entries(values()).filter(([k, v]) => v !== user[k])),
  };
}

async function add() {
  const name = h("input", { required: true, maxlength: 64, autocapitalize: "none" });
  const { fields, values } = settingsForm(NEW_USER);
  let added = null;
  await dialog({
    title: "Add a user",
    body: [field("Name", name, "Letters, digits and . _ @ -"), fields],
    confirm: "Add the user",
    action: async () => {
      added = await send("POST", "/v1/users", { name: name.value.trim(), ...values() });
    },
  });
  if (added) await showSecret(added.name, added.token);
}

function edit(user) {
  const { fields, changes } = settingsForm(user);
  const action = () => send("PATCH", userPath(user.name), changes());
  return dialog({ title: `Edit ${user.name}`, body: fields, confirm: "Save", action });
}

const remove = ({ name }) =>
  dialog({
    title: `Remove ${name}?`,
    body: h("p", "Their tokens are revoked. Their jobs stay, and running ones go on."),
    confirm: "Remove the user",
    dismiss: "Keep them",
    danger: true,
    action: () => send("DELETE", userPath(name)),
  });

const nameLink = ({ name }) =>
  h(
    "div.row.tight",
    h("a.name", { href: url("/", { owner: name }), title: "Their jobs" }, name),
    name === identity.name && h("span.chip", "you"),
  );
const roleOf = ({ name, role }) =>
  role ?? (name === SERVICE_USER ? "admin" : h("span.muted", "removed"));

const USAGE = [
  { title: "Devices", hint: "Held now", kind: ".number.wide", cell: (user) => user.devices },
  { title: "Device-hours", kind: ".number", cell: (user) => hours(user.device_hours) },
  {
    title: "Lately",
    hint: "Device-hours, of which each counts half for every hour since",
    kind: ".number.wide",
    cell: (user) => hours(user.recent_device_hours),
  },
  { title: "Max devices", kind: ".number.wide", cell: (user) => limit(user.max_devices) },
  { title: "Max priority", kind: ".number.wide", cell: (user) => limit(user.max_priority) },
];

export function usersView(root, signal) {
  const isAdmin = identity.role === "admin";
  const [getUsage, getUsers, list] = [revalidating(signal), revalidating(signal), h("div.stack")];
  const button = (label, action, kind) =>
    actionButton(label, () => action().finally(refresh), kind);
  const actions = (user) =>
    user.role &&
    h(
      "div.row.tight.buttons",
      button("Edit", () => edit(user)),
      h("a.button", { href: `/users/${encodeURIComponent(user.name)}/tokens` }, "Tokens"),
      button("Remove", () => remove(user), ".danger"),
    );
  const columns = [
    { title: "User", kind: ".main", cell: nameLink },
    isAdmin && { title: "Role", kind: ".wide", cell: roleOf },
    ...USAGE,
    isAdmin && { title: "Actions", cell: actions },
  ];

  async function load() {
    const [usage, added] = await Promise.all([
      getUsage("/v1/usage"),
      isAdmin ? getUsers("/v1/users") : { users: [] },
    ]);
    const byName = new Map([...usage.users, ...added.users].map((user) => [user.name, user]));
    const users = [...byName.values()];
    render(
      list,
      table("Users", columns, users, (user) => user.name),
      h("p.muted", "Within a priority, the next devices go to whoever has used least lately."),
    );
  }

  const refresh = poll(
    signal,
    load,
    () => PACE_MS,
    (error) => showError(list, error),
  );
  setTitle("Users");
  root.append(
    h(
      "div.row",
      h("h1.cut", "Users"),
      identity.name !== READ_TOKEN_USER && h("a.button", { href: "/tokens" }, "Your tokens"),
      isAdmin && button("Add a user", add, ".primary"),
    ),
    list,
  );
}
