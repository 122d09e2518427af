// Calls to the HTTP API.

import { endRefusedSession, token } from "./session.js";

const OUTAGES = [0, 502, 503, 504];
/** Longer than a long poll. A connection that died without a word is given up after this. */
const READ_TIMEOUT_MS = 40_000;

let answeredAt = performance.now();
export const silenceMs = () => performance.now() - answeredAt;

/** A refusal with its problem document, or status 0 where nothing answered. */
export class ApiError extends Error {
  constructor(status, problem = {}) {
    super(
      problem.detail ??
        (status ? `The service answered ${status}.` : "The service does not answer."),
    );
    this.status = status;
    this.problem = problem;
    this.isOutage = OUTAGES.includes(status);
  }
}

/** `path` with a query. An array repeats its key, and an empty value is left out. */
export function url(path, query = {}) {
  const pairs = Object.entries(query)
    .flatMap(([key, value]) => [value].flat().map((item) => [key, item]))
    .filter(([, value]) => value != null && value !== "");
  return pairs.length ? `${path}?${new URLSearchParams(pairs)}` : path;
}

export const jobPath = (id, rest = "") => `/v1/jobs/${encodeURIComponent(id)}${rest}`;
export const sweepPath = (id, rest = "") => `/v1/sweeps/${encodeURIComponent(id)}${rest}`;

const bearer = (value) => `Bearer ${value}`;

function refusal(status, text) {
  try {
    return new ApiError(status, JSON.parse(text));
  } catch {
    return new ApiError(status); // A proxy's own error page.
  }
}

/** JSON as values, an image as a Blob, and anything else as text. */
async function bodyOf(response) {
  const type = response.headers.get("Content-Type") ?? "";
  if (response.ok && type.startsWith("image/")) return response.blob();
  const text = await response.text();
  return response.ok && text && type.startsWith("application/json") ? JSON.parse(text) : text;
}

/** With `as`, another token than the session's is tried, and a 401 does not end the session. */
async function request(address, { as, headers, signal, timeoutMs, ...options } = {}) {
  // A change may take long, and giving up would not undo it.
  const timeout = !options.method && AbortSignal.timeout(timeoutMs ?? READ_TIMEOUT_MS);
  let response, data;
  try {
    response = await fetch(address, {
      ...options,
      headers: { ...headers, Authorization: bearer(as ?? token()) },
      signal: AbortSignal.any([signal, timeout].filter(Boolean)),
      cache: "no-store",
    });
    data = await bodyOf(response);
  } catch {
    signal?.throwIfAborted();
    throw new ApiError(0);
  }
  if (!OUTAGES.includes(response.status)) answeredAt = performance.now();
  if (response.status === 401 && !as) endRefusedSession();
  if (response.status >= 400) throw refusal(response.status, data);
  return { response, data };
}

export const call = async (address, options) => (await request(address, options)).data;
export const get = (address, signal) => call(address, { signal });
export const send = (method, address, json) =>
  call(address, {
    method,
    body: JSON.stringify(json),
    headers: { "Content-Type": "application/json" },
  });

/** A `get` for polling: while the address and its ETag stay the same, it gives the same object. */
export function revalidating(signal) {
  let last = null;
  return async (address) => {
    const known = last?.address === address && last.etag ? last : null;
    const headers = known ? { "If-None-Match": known.etag } : {};
    const { response, data } = await request(address, { signal, headers });
    if (response.status === 304) return known.data;
    last = { address, data, etag: response.headers.get("ETag") };
    return data;
  };
}

/** The same for several things at once, each under a key of its own. */
export function revalidatingEach(signal) {
  const getters = new Map();
  return (key, address) => {
    if (!getters.has(key)) getters.set(key, revalidating(signal));
    return getters.get(key)(address);
  };
}

function saveAs(href, filename = "") {
  Object.assign(document.createElement("a"), { href, download: filename }).click();
}

export function saveText(parts, filename) {
  const href = URL.createObjectURL(new Blob(parts, { type: "text/plain" }));
  saveAs(href, filename);
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** A ticket lets the browser stream the file to disk itself, however large it is. */
export async function download(path) {
  saveAs((await send("POST", "/v1/tickets", { path })).url);
}

/** Resolves to the upload's ref. It uses XMLHttpRequest because fetch reports no progress. */
export function upload(file, onProgress, signal) {
  return new Promise((resolve, reject) => {
    const xhr = new XMLHttpRequest();
    xhr.open("POST", url("/v1/uploads", { filename: file.name }));
    xhr.setRequestHeader("Authorization", bearer(token()));
    xhr.setRequestHeader("Content-Type", "application/octet-stream");
    xhr.upload.onprogress = (event) => onProgress(event.loaded / (event.total || 1));
    xhr.onloadend = () => {
      if (signal.aborted) reject(signal.reason);
      else if (xhr.status >= 200 && xhr.status < 300) resolve(JSON.parse(xhr.responseText).ref);
      else reject(refusal(xhr.status, xhr.responseText));
    };
    signal.addEventListener("abort", () => xhr.abort());
    xhr.send(file);
  });
}
