/** @file Renders an image with its results, and lets the user select a face. */

import { getElement, updateText } from "./dom.js";
import { METHOD_COLORS, drawAnnotatedImage, drawEyeCrop, getFaceNumber } from "./draw.js";

const METHOD_TITLES = { net: "net (neural network)", ipd: "ipd (paper)", zep: "zep (paper)" };

/**
 * @typedef {object} View
 * @property {string} sourceName The file name, or "the webcam".
 * @property {CanvasImageSource} image
 * @property {object[]} results One for each method. The first is drawn on the image.
 * @property {import("./chart.js").OpennessChart} [chart] Present only for video.
 */

/** @type {?View} */
let currentView = null;
// In video this is a track ID, so the selection persists while that person is out of view.
let selectedFaceNumber = null;

export function clearResults(statusText = "") {
  currentView = null;
  selectedFaceNumber = null;
  getElement("results").hidden = true;
  getElement("error").textContent = "";
  getElement("status").textContent = statusText;
}

/** @param {View} view */
export function showResults(view) {
  currentView = view;
  const { sourceName, image, results, chart } = view;
  const { faces, width, height, method } = results[0];
  const faceNumbers = faces.map(getFaceNumber);
  const selectedIndex = Math.max(faceNumbers.indexOf(selectedFaceNumber), 0);
  const selectedFace = faces[selectedIndex];
  if (selectedFace) selectedFaceNumber ??= faceNumbers[selectedIndex];

  updateText(getElement("status"), `${formatFaceCount(faces.length)} in ${sourceName}, ${width}×${height}.`);
  getElement("results").hidden = false;
  getElement("face-field").hidden = faces.length < 2;
  getElement("method-field").hidden = !chart;
  getElement("chart-figure").hidden = !chart;
  updateFaceMenu(faceNumbers, faceNumbers[selectedIndex]);
  drawAnnotatedImage(getElement("image"), image, results[0], selectedFace);
  getElement("method-cards").replaceChildren(...results.map((result) => createMethodCard(image, result, selectedFace)));
  if (chart) showChart(chart, selectedFace, method);
}

function formatFaceCount(count) {
  if (count === 0) return "No face";
  return count === 1 ? "1 face" : `${count} faces`;
}

/** Modifies the menu only if it has changed. Otherwise every video frame would close it. */
function updateFaceMenu(faceNumbers, selectedNumber) {
  const menu = getElement("face-select");
  const sortedNumbers = faceNumbers.toSorted((first, second) => first - second);
  const listedNumbers = [...menu.options].map(({ value }) => value);
  if (String(listedNumbers) !== String(sortedNumbers)) {
    menu.replaceChildren(...sortedNumbers.map((number) => new Option(number)));
  }
  if (menu.value !== String(selectedNumber)) menu.value = selectedNumber;
}

function showChart(chart, face, method) {
  chart.drawTrack(getElement("chart"), face?.id);
  const legend =
    method === "net" ? "Openness of the right eye in blue, and of the left in orange." : "Only net measures openness.";
  const caption = face ? `Face ${face.id}. ${legend} Blinks, in green: ${chart.getBlinkCount(face.id)}.` : "";
  updateText(getElement("chart-caption"), caption);
}

/** Returns an element with one method's timing, and its head pose and eyes for `selectedFace`. */
function createMethodCard(image, result, selectedFace) {
  const card = getElement("method-card-template").content.firstElementChild.cloneNode(true);
  const timing = result.timing_ms;
  card.style.borderTopColor = METHOD_COLORS[result.method];
  card.querySelector("h2").textContent = METHOD_TITLES[result.method];
  card.querySelector(".timing").textContent = `total ${timing.total.toFixed(1)} ms, eyes ${timing.eyes.toFixed(1)} ms`;
  // Match by position, since each method may sort faces of nearly equal size differently.
  const face = selectedFace && findNearestFace(result.faces, getBoxCenter(selectedFace.box));
  card.querySelector(".eyes").hidden = !face;
  if (!face) return card;

  card.querySelector(".head-pose").textContent = formatHeadPose(face);
  const [rightFigure, leftFigure] = card.querySelectorAll("figure");
  for (const [figure, sideName, eye] of [
    [rightFigure, "Right", face.right_eye],
    [leftFigure, "Left", face.left_eye],
  ]) {
    drawEyeCrop(figure.querySelector("canvas"), image, result, face, eye);
    figure.querySelector("figcaption").textContent = formatEye(sideName, eye);
  }
  return card;
}

function formatHeadPose(face) {
  const angleNames = ["yaw", "pitch", "roll"].filter((name) => face[name] !== null);
  return angleNames.map((name) => `${name} ${Math.round(face[name])}°`).join(", ");
}

function formatEye(sideName, eye) {
  const stateSuffix = eye.state ? `, ${eye.state}` : "";
  return `${sideName}: ${eye.x.toFixed(1)}, ${eye.y.toFixed(1)}\nconfidence ${eye.confidence.toFixed(2)}${stateSuffix}`;
}

/** Returns the face whose box center is nearest to `point`, in widths of that box. */
function findNearestFace(faces, point) {
  function computeDistance({ box }) {
    const center = getBoxCenter(box);
    return Math.hypot(center.x - point.x, center.y - point.y) / box.width;
  }
  return faces.toSorted((first, second) => computeDistance(first) - computeDistance(second))[0];
}

function getBoxCenter({ x, y, width, height }) {
  return { x: x + width / 2, y: y + height / 2 };
}

function selectFace(faceNumber) {
  selectedFaceNumber = faceNumber;
  showResults(currentView);
}

getElement("face-select").onchange = ({ target }) => selectFace(Number(target.value));
getElement("image").onclick = ({ offsetX, offsetY, target }) => {
  const { faces, width, height } = currentView.results[0];
  const point = { x: (offsetX / target.clientWidth) * width, y: (offsetY / target.clientHeight) * height };
  const face = findNearestFace(faces, point);
  if (face) selectFace(getFaceNumber(face, faces.indexOf(face)));
};
