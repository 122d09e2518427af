// Repeats a task for as long as a view is open and its tab is shown.

import { ApiError, call, silenceMs } from "./api.js";

const RETRY_MS = [1000, 2000, 4000, 8000];
const [SILENCE_MS, PING_CHECK_MS, PING_TIMEOUT_MS] = [3500, 1000, 4000];
const cutOff = new Set();

function markCutOff(task, isCutOff) {
  if (isCutOff) cutOff.add(task);
  else cutOff.delete(task);
  document.getElementById("offline").hidden = !cutOff.size;
}

/**
 * Run `task` now, and again `delayMs()` after each run, until `signal` aborts. Runs never overlap.
 * An outage raises the banner, and any other refusal goes to `onRefusal`. A failed run is retried,
 * unless the request itself was at fault.
 * Returns a function that asks for a run at once.
 */
export function poll(signal, task, delayMs, onRefusal) {
  let timer;
  let running = false;
  let again = false;
  let failures = 0;

  async function run() {
    clearTimeout(timer);
    again = running;
    if (running || signal.aborted) return;
    running = true;
    let hopeless = false;
    try {
      await task();
      failures = 0;
      markCutOff(task, false);
    } catch (error) {
      if (signal.aborted) return;
      failures += 1;
      hopeless = error.status >= 400 && error.status < 500 && error.status !== 429;
      markCutOff(task, Boolean(error.isOutage));
      if (!(error instanceof ApiError)) reportError(error);
      else if (!error.isOutage) onRefusal(error);
    } finally {
      running = false;
    }
    const retryMs = hopeless ? Infinity : (RETRY_MS[failures - 1] ?? RETRY_MS.at(-1));
    const delay = failures ? retryMs : delayMs();
    if (again) run();
    else if (delay !== Infinity) timer = setTimeout(runIfShown, delay);
  }

  const runIfShown = () => document.hidden || run();
  document.addEventListener("visibilitychange", runIfShown, { signal });
  signal.addEventListener("abort", () => markCutOff(task, false));
  queueMicrotask(run);
  return run;
}

/** Run `task` until it has succeeded once. */
export function once(signal, task, onRefusal) {
  const done = childOf(signal);
  poll(
    done.signal,
    () => task().then(() => done.abort()),
    () => Infinity,
    onRefusal,
  );
}

/** A frozen service refuses nothing, so its silence has to be noticed. */
export function watchService(signal) {
  const ping = () => silenceMs() > SILENCE_MS && call("/healthz", { timeoutMs: PING_TIMEOUT_MS });
  poll(
    signal,
    ping,
    () => PING_CHECK_MS,
    () => {},
  );
}

export const isActive = (job) => job.state === "starting" || job.state === "running";
export const hasEnded = (job) => ["succeeded", "pruned", "failed", "cancelled"].includes(job.state);

/** How long to wait before asking about these jobs again. */
export function paceOf(jobs) {
  if (jobs.some((job) => isActive(job) || job.state === "queued")) return 1000;
  return jobs.every(hasEnded) ? 30_000 : 5000;
}

/** A controller that also aborts with `signal`. */
export function childOf(signal) {
  const child = new AbortController();
  signal.addEventListener("abort", () => child.abort(), { signal: child.signal });
  return child;
}

export function debounce(action, delayMs, signal) {
  let timer;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(() => signal?.aborted || action(), delayMs);
  };
}
