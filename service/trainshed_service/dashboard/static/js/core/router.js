// Maps the address to a view. A view is `(root, signal, pathParts) => void`; `signal` aborts when
// the user leaves it. It may return a function that takes later path parts and says whether it
// dealt with them itself.

import { url } from "./api.js";
import { debounce } from "./poll.js";

const SAVE_SCROLL_MS = 300;

let show;
let isRestoring = false;

function saveScroll() {
  if (!isRestoring) history.replaceState({ scrollY }, "");
}

/** A view fills in as its answers come, so the browser's own attempt would be too early. */
function restoreScroll(root, signal) {
  const top = history.state?.scrollY ?? 0;
  const growth = new ResizeObserver(() => {
    scrollTo(0, top);
    if (scrollY >= top - 1) stop();
  });
  const stop = () => {
    isRestoring = false;
    growth.disconnect();
  };
  isRestoring = true;
  growth.observe(root);
  signal.addEventListener("abort", stop);
  for (const type of ["wheel", "pointerdown", "keydown"])
    addEventListener(type, stop, { signal, passive: true });
}

/** `routes` are pairs of a pattern and a view. `fallback` is the view of any other address. */
export function startRouter(main, routes, fallback) {
  let current = null;

  show = () => {
    const route = routes.find(([pattern]) => pattern.test(location.pathname));
    const [pattern, view] = route ?? [/^/, fallback];
    const parts = pattern.exec(location.pathname)?.groups ?? {};
    if (current?.view === view && current.stay?.(parts)) return;

    if (current) {
      current.controller.abort();
      main.focus({ preventScroll: true });
    }
    for (const link of document.querySelectorAll(".top nav a")) {
      link.ariaCurrent = pattern.test(link.pathname) && route ? "page" : null;
    }
    const root = document.createElement("div");
    root.className = "stack";
    main.replaceChildren(root);
    const controller = new AbortController();
    current = { view, controller, stay: view(root, controller.signal, parts) };
    restoreScroll(root, controller.signal);
  };

  history.scrollRestoration = "manual";
  addEventListener("scroll", debounce(saveScroll, SAVE_SCROLL_MS));
  addEventListener("popstate", show);
  document.addEventListener("click", (event) => {
    const href = event.target.closest("a")?.getAttribute("href");
    const modified = event.ctrlKey || event.metaKey || event.shiftKey || event.altKey;
    if (modified || !href) return;
    if (href === `#${main.id}`) main.focus();
    else if (routes.some(([pattern]) => pattern.test(href.split("?")[0]))) navigate(href);
    else return;
    event.preventDefault();
  });
  show();
}

export function navigate(address) {
  saveScroll();
  history.pushState(null, "", address);
  show();
}

export const params = () => new URLSearchParams(location.search);

/** This view's address with some parameters changed; an empty value removes one. */
export function addressWith(changes) {
  const now = params();
  const kept = Object.fromEntries([...now.keys()].map((key) => [key, now.getAll(key)]));
  return url(location.pathname, { ...kept, ...changes });
}

export function setParams(changes) {
  history.replaceState(history.state, "", addressWith(changes));
  dispatchEvent(new Event("paramschange"));
}

export const setTitle = (title) => (document.title = `${title} · Trainshed`);
export const jobAddress = (id) => `/jobs/${encodeURIComponent(id)}`;
export const sweepAddress = (id) => `/sweeps/${encodeURIComponent(id)}`;
