// The token. It travels in a header and never in a cookie, so no other site can act with it.
//
// A browser's tabs share one login. While there is one, a tab that was opened by a link may use the
// link's token instead.

/** What a header can carry. */
export const TOKEN_SHAPE = /^[ -~]+$/;
export const SERVICE_USER = "service";
export const READ_TOKEN_USER = "read-token";
export const REFUSED = "The service does not accept that token.";

export const sharedToken = () => localStorage.getItem("token");
const storedToken = () => sharedToken() && (sessionStorage.getItem("token") ?? sharedToken());

let current = storedToken();
if (!sharedToken()) sessionStorage.removeItem("token");

export const token = () => current;
/** The answer of /v1/whoami. It decides only what is shown; the service decides what is allowed. */
export const identity = {};
export const canWrite = () => identity.access === "write";
export const canSteer = ({ owner }) => identity.role === "admin" || owner === identity.name;
export const logOutReason = () => sessionStorage.getItem("logout-reason") ?? "";

export function logIn(newToken) {
  current = newToken;
  sessionStorage.removeItem("token");
  localStorage.setItem("token", newToken);
}

export function logInThisTab(newToken) {
  current = newToken;
  sessionStorage.setItem("token", newToken);
}

/** Reloading drops all that the page holds, but only once the service answers. */
function reload() {
  document.getElementById("view").replaceChildren();
  for (const dialog of document.querySelectorAll("dialog")) dialog.remove();
  location.reload();
}

export function logOut() {
  localStorage.removeItem("token");
  sessionStorage.clear();
  reload();
}

/** Other tabs keep their login unless it is the same. This one asks for a new one. */
export function endRefusedSession() {
  if (current === sharedToken()) localStorage.removeItem("token");
  else sessionStorage.setItem("token", "");
  sessionStorage.setItem("logout-reason", REFUSED);
  reload();
}

/** Follow a login or logout in another tab, or one made while Back kept this page alive. */
export function watchSession() {
  const follow = () => {
    if (storedToken() === current) return;
    if (!sharedToken()) sessionStorage.clear();
    reload();
  };
  addEventListener("storage", follow);
  addEventListener("pageshow", follow);
}

/** The token of a `#token=…` link, or null. */
export function tokenInAddress() {
  // A plus in a token is a plus, not the space that a form would make of it.
  return new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B")).get("token");
}
