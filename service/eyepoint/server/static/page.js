/** @file The entry point of the demo page: it handles user input and runs one task at a time. */

import { ApiKeyError, fetchBlob, fetchJson, openStream } from "./api.js";
import { captureFrames } from "./camera.js";
import { OpennessChart } from "./chart.js";
import { showCurlCommand, showTrackCommand } from "./commands.js";
import { getElement } from "./dom.js";
import { METHOD_COLORS } from "./draw.js";
import { clearResults, showResults } from "./view.js";

/** @typedef {(signal: AbortSignal, apiKey: string) => Promise<void>} Task */

/** @type {?string[]} The methods in the service's model store. The first task fetches them. */
let availableMethods = null;
/** @type {?{task: Task, controller: AbortController}} */
let currentRun = null;

/**
 * Cancels the current task and runs `task`, showing its error if it fails.
 * @param {Task} task
 */
async function startTask(task) {
  cancelTask();
  const controller = new AbortController();
  const { signal } = controller;
  currentRun = { task, controller };
  if (isWebcamRunning()) getElement("webcam").textContent = "Stop the webcam";
  clearResults(isWebcamRunning() ? "Starting the webcam…" : "Processing the photo…");
  try {
    availableMethods ??= await loadMethods(signal);
    await task(signal, getElement("api-key").value.trim());
  } catch (error) {
    if (signal.aborted) return;
    showError(error.message);
    if (error instanceof ApiKeyError) promptForApiKey(task);
  }
}

function cancelTask() {
  currentRun?.controller.abort();
  currentRun = null;
  getElement("webcam").textContent = "Start the webcam";
}

function isWebcamRunning() {
  return currentRun?.task === trackWebcam;
}

/** Cancels the current task, and replaces the results with `message`. */
function showError(message) {
  cancelTask();
  clearResults();
  getElement("error").textContent = message;
}

/** Shows the API key form. Submitting it retries `task`. */
function promptForApiKey(task) {
  const form = getElement("api-key-form");
  form.hidden = false;
  getElement("api-key").select();
  form.onsubmit = (event) => {
    event.preventDefault();
    startTask(task);
  };
}

/** Fetches the names of the available methods, and fills the webcam's method menu with them. */
async function loadMethods(signal) {
  const { models } = await fetchJson("models", { signal });
  const methods = Object.keys(METHOD_COLORS).filter((method) => method in models);
  getElement("method-select").replaceChildren(...methods.map((method) => new Option(method)));
  return methods;
}

/**
 * Runs every available method on `file`, and shows the results.
 * @param {File} file
 * @param {"disk" | "sample" | "clipboard"} fileSource
 */
async function locateInFile(file, fileSource, signal, apiKey) {
  const request = { body: file, apiKey, signal };
  const results = [];
  for (const method of availableMethods) results.push(await fetchJson(`locate?method=${method}`, request));
  // The service renders the preview, since browsers lack some formats and ignore the orientation of others.
  const image = await createImageBitmap(await fetchBlob("preview", request));
  signal.throwIfAborted();
  showResults({ sourceName: file.name, image, results });
  showCurlCommand(file, fileSource, results[0].method, apiKey);
}

/** @type {Task} */
async function locateInSample(signal, apiKey) {
  const file = new File([await fetchBlob("static/sample.jpg", { signal })], "sample.jpg");
  await locateInFile(file, "sample", signal, apiKey);
}

/** @type {Task} */
async function trackWebcam(signal, apiKey) {
  const method = getElement("method-select").value;
  const chart = new OpennessChart();
  let sendFrame = null;
  showTrackCommand(method);
  for await (const { image, timeSeconds, jpeg } of captureFrames(signal)) {
    // The stream opens at the first frame, so that it is not held while the browser asks for permission.
    sendFrame ??= await openStream(method, apiKey, signal);
    const result = await sendFrame(jpeg, timeSeconds);
    signal.throwIfAborted();
    chart.addResult(result);
    showResults({ sourceName: "the webcam", image, results: [result], chart });
  }
}

/** `file` is undefined if the user dropped something else, such as a link. */
function handleFile(file, fileSource) {
  if (file) startTask((signal, apiKey) => locateInFile(file, fileSource, signal, apiKey));
  else showError("That is not a file. Save the photo first, then drop or choose it.");
}

getElement("choose-file").onclick = () => getElement("file").click();
getElement("file").onchange = ({ target }) => {
  if (target.files.length) handleFile(target.files[0], "disk");
  target.value = ""; // Otherwise choosing the same file again fires no event.
};
getElement("sample").onclick = () => startTask(locateInSample);
getElement("webcam").onclick = ({ detail: clickCount }) => {
  if (clickCount > 1) return; // A double click toggles the webcam only once.
  if (isWebcamRunning()) {
    cancelTask();
    getElement("status").textContent = "The webcam is off.";
  } else {
    startTask(trackWebcam);
  }
};
getElement("method-select").onchange = () => {
  if (isWebcamRunning()) startTask(trackWebcam);
};
document.onpaste = ({ clipboardData }) => {
  if (clipboardData.files.length) handleFile(clipboardData.files[0], "clipboard");
};
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  event.preventDefault();
  handleFile(event.dataTransfer.files[0], "disk");
};
