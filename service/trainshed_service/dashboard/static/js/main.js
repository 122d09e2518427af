// Logs in, then hands the page to the router.

import { get } from "./core/api.js";
import { h, render } from "./core/dom.js";
import { once, watchService } from "./core/poll.js";
import { setTitle, startRouter } from "./core/router.js";
import {
  identity,
  logOut,
  logOutReason,
  REFUSED,
  token,
  tokenInAddress,
  watchSession,
} from "./core/session.js";
import { empty, ignoreStrayClicks, showError, toast } from "./ui/notices.js";
import { clusterView } from "./views/cluster.js";
import { compareView } from "./views/compare.js";
import { jobView } from "./views/job/job.js";
import { jobsView } from "./views/jobs.js";
import { logInByLink, loginView } from "./views/login.js";
import { submitView } from "./views/submit/submit.js";
import { sweepView } from "./views/sweep/sweep.js";
import { sweepsView } from "./views/sweeps.js";
import { tokensView } from "./views/users/tokens.js";
import { usersView } from "./views/users/users.js";

const ROUTES = [
  [/^\/(?:jobs)?$/, jobsView],
  [/^\/jobs\/(?<id>[^/]+)(?:\/(?<tab>[^/]+))?$/, jobView],
  [/^\/sweeps$/, sweepsView],
  [/^\/sweeps\/(?<id>[^/]+)(?:\/(?<tab>[^/]+))?$/, sweepView],
  [/^\/compare$/, compareView],
  [/^\/submit$/, submitView],
  [/^\/cluster$/, clusterView],
  [/^\/users$/, usersView],
  [/^(?:\/users\/(?<name>[^/]+))?\/tokens$/, tokensView],
];
const main = document.getElementById("view");
const forever = new AbortController().signal;
const start = (task) => once(forever, task, (error) => showError(main, error));

function unknownView(root) {
  setTitle("Not found");
  const home = h("a.button", { href: "/" }, "All jobs");
  render(root, empty("Not found", h("p", "The dashboard has no page at this address."), home));
}

async function enter() {
  Object.assign(identity, await get("/v1/whoami"));
  document.body.dataset.access = identity.access;
  document.getElementById("log-out").title = `You are ${identity.name} (${identity.role})`;
  startRouter(main, ROUTES, unknownView);
}

async function open(linkToken) {
  const isStale = linkToken !== null && !(await logInByLink(linkToken));
  if (!token()) return loginView(main, isStale ? REFUSED : logOutReason(), () => start(enter));
  await enter();
  if (isStale) toast("The link's token is not accepted. You are still logged in as before.");
}

document.getElementById("log-out").onclick = logOut;
addEventListener("hashchange", () => tokenInAddress() !== null && location.reload());
ignoreStrayClicks();
watchSession();

const linkToken = tokenInAddress();
// Keeps the token out of the address bar and the history.
if (linkToken !== null) history.replaceState(null, "", location.pathname + location.search);
start(() => open(linkToken));
watchService(forever);
