// Posts a config, in YAML or JSON, as a job or as a sweep.

import { call } from "./api.js";
import { jobAddress, navigate, sweepAddress } from "./router.js";

const SWEEP_KEY = /^["']?sweep["']?\s*:|^\s*\{[^]*"sweep"\s*:\s*\{/m;

export const isSweep = (text) => SWEEP_KEY.test(text);

const post = (text, query, { headers, signal }) =>
  call(`${isSweep(text) ? "/v1/sweeps" : "/v1/jobs"}${query}`, {
    method: "POST",
    body: text,
    headers: { "Content-Type": "application/yaml", ...headers },
    signal,
  });

/** Resolves to the job or sweep that it would be. */
export const dryRun = (text, signal) => post(text, "?dry_run=true", { signal });

/**
 * Submit it and open its page. A text keeps its key until it has an answer, through a reload too,
 * so submitting it again after a lost answer makes no second job.
 */
export async function submitAndOpen(text) {
  const last = JSON.parse(sessionStorage.getItem("unanswered"));
  const key = last?.text === text ? last.key : crypto.getRandomValues(new Uint32Array(4)).join("-");
  sessionStorage.setItem("unanswered", JSON.stringify({ text, key }));
  const { id } = await post(text, "", { headers: { "Idempotency-Key": key } });
  sessionStorage.removeItem("unanswered");
  navigate(isSweep(text) ? sweepAddress(id) : jobAddress(id));
}
