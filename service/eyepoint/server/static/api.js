/** @file The client of the service's API. Every failure is an Error with a message for the user. */

const TIMEOUT_MS = 60_000; // Longer than the service's own request timeout.
const UNAUTHORIZED_STATUS = 401;
const UNREACHABLE_MESSAGE = "The service did not respond. Is it still running?";
const STREAM_FAILED_MESSAGE =
  "The service rejected or dropped the stream. " +
  "It may be at capacity, stopped, or behind a proxy that does not support WebSockets.";

/** The API key is missing or wrong. */
export class ApiKeyError extends Error {
  constructor(apiKey) {
    super(apiKey ? "That API key is wrong. Check it and try again." : "This service needs its API key. Enter it above.");
  }
}

/**
 * A request is a POST if it has a `body`, and otherwise a GET.
 * @typedef {{body?: Blob, apiKey?: string, signal?: AbortSignal}} RequestOptions
 */

/** @param {RequestOptions} options */
export function fetchJson(url, options) {
  return sendRequest(url, (response) => response.json(), options);
}

/** @param {RequestOptions} options */
export function fetchBlob(url, options) {
  return sendRequest(url, (response) => response.blob(), options);
}

async function sendRequest(url, readBody, { body, apiKey, signal } = {}) {
  const timeoutSignal = AbortSignal.timeout(TIMEOUT_MS);
  let response;
  try {
    response = await fetch(url, {
      method: body ? "POST" : "GET",
      headers: apiKey ? { Authorization: `Bearer ${encodeHeaderValue(apiKey)}` } : {},
      body: body?.slice(), // Slicing removes the file's own content type, which may be wrong.
      signal: signal ? AbortSignal.any([timeoutSignal, signal]) : timeoutSignal,
    });
    if (response.ok) return await readBody(response);
  } catch {
    throw new Error(UNREACHABLE_MESSAGE);
  }
  if (response.status === UNAUTHORIZED_STATUS) throw new ApiKeyError(apiKey);
  const problem = await response.json().catch(() => ({}));
  throw new Error(problem.detail ?? `The service responded with status ${response.status}.`);
}

/** Returns one character for each UTF-8 byte of `text`, since `fetch` sends header values as Latin-1. */
function encodeHeaderValue(text) {
  return String.fromCharCode(...new TextEncoder().encode(text));
}

/**
 * Opens the `/stream` WebSocket, which stays open until `signal` aborts.
 * @returns {Promise<(jpeg: Blob, timeSeconds: number) => Promise<object>>}
 *   A function that sends one frame and returns its result. Calls must not overlap.
 */
export async function openStream(method, apiKey, signal) {
  signal.throwIfAborted();
  const url = new URL(`stream?method=${method}`, location.href);
  url.protocol = url.protocol.replace("http", "ws");
  const socket = new WebSocket(url);
  signal.addEventListener("abort", () => socket.close());
  let firstError = null;
  let pendingEvent = null;

  /** Rejects the current wait and all later ones. The first error is the most specific. */
  function failStream(error) {
    firstError ??= error;
    pendingEvent.reject(firstError);
  }

  /** Waits until the socket opens or receives a result. */
  function waitForEvent() {
    pendingEvent = Promise.withResolvers();
    if (firstError) pendingEvent.reject(firstError);
    const timer = setTimeout(() => failStream(new Error(UNREACHABLE_MESSAGE)), TIMEOUT_MS);
    return pendingEvent.promise.finally(() => clearTimeout(timer));
  }

  socket.onopen = () => pendingEvent.resolve();
  socket.onclose = ({ reason }) => failStream(new Error(reason ? `The stream ended. ${reason}` : STREAM_FAILED_MESSAGE));
  socket.onmessage = ({ data }) => {
    const message = JSON.parse(data);
    const isProblem = Boolean(message.code);
    if (!isProblem) pendingEvent.resolve(message);
    else if (message.status === UNAUTHORIZED_STATUS) failStream(new ApiKeyError(apiKey));
    else failStream(new Error(message.detail));
  };
  await waitForEvent();
  if (apiKey) socket.send(JSON.stringify({ api_key: apiKey }));
  return (jpeg, timeSeconds) => {
    socket.send(JSON.stringify({ time: timeSeconds }));
    socket.send(jpeg);
    return waitForEvent();
  };
}
