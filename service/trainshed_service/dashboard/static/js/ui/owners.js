// Whose a job or a sweep is. With no users added, none of this shows.

import { url } from "../core/api.js";
import { h } from "../core/dom.js";
import { addressWith, params } from "../core/router.js";
import { canWrite, identity, SERVICE_USER } from "../core/session.js";

export const hasOwners = (subjects) => subjects.some(({ owner }) => owner !== SERVICE_USER);

export const byOwner = (owner) =>
  owner !== SERVICE_USER && [" by ", h("a", { href: url("/", { owner }) }, owner)];

export const OWNER_COLUMN = {
  title: "Owner",
  kind: ".wide",
  cell: ({ owner }) => h("a", { href: addressWith({ owner, after: null, before: null }) }, owner),
};

/** A switch for the owner in the address, or else for the reader. */
export function ownerFilter(listing) {
  const asked = params().get("owner");
  const owner = asked ?? (canWrite() && identity.name !== SERVICE_USER && identity.name);
  const onchange = ({ target }) => listing.change({ owner: target.checked ? owner : null });
  const box = h("input", { type: "checkbox", checked: asked !== null, onchange });
  return owner && h("label.toggle", box, owner === identity.name ? "Only mine" : `Only ${owner}'s`);
}
