/**
 * @file Draws results on a canvas. A `result` is the JSON of `/locate` or `/stream`.
 * Coordinates are the service's: pixels of the upright, full-size image.
 */

export const METHOD_COLORS = { net: "#00c853", ipd: "#ff9100", zep: "#e040fb" };
const HEAD_POSE_COLOR = "#40c4ff";
const SELECTION_COLOR = "#ffea00";
const LABEL_TEXT_COLOR = "#000";

const CANVAS_LONGER_SIDE_PIXELS = 1200;
const LINE_WIDTH_CANVAS_PIXELS = 3;
const CROSS_RADIUS_EYE_DISTANCES = 1 / 12;
const HEAD_POSE_LENGTH_BOX_WIDTHS = 0.6;

const LABEL_HEIGHT_BOX_WIDTHS = 1 / 3;
const MAX_LABEL_HEIGHT_BOX_WIDTHS = 2 / 3;
const MIN_LABEL_HEIGHT_IMAGE_SIDES = 1 / 45;
const MAX_LABEL_HEIGHT_IMAGE_SIDES = 1 / 22;
const PADDING_LABEL_HEIGHTS = 0.3;
const DIGIT_WIDTH_LABEL_HEIGHTS = 0.55;
const FONT_SIZE_LABEL_HEIGHTS = 0.9;
const TEXT_MIDDLE_LABEL_HEIGHTS = 0.55;

const EYE_CROP_WIDTH_EYE_DISTANCES = 0.7;
const EYE_LINE_WIDTH_CANVAS_PIXELS = 2;
const EYE_CROSS_RADIUS_CANVAS_PIXELS = 12;
const EYE_CORNER_RADIUS_CANVAS_PIXELS = 3;

/** Returns the number shown for a face: its track ID in video, or else its one-based index. */
export function getFaceNumber(face, index) {
  return face.id ?? index + 1;
}

/** Resizes `canvas`, and draws `image` with each face's box, pupils, head pose and number. */
export function drawAnnotatedImage(canvas, image, result, selectedFace) {
  const scale = CANVAS_LONGER_SIDE_PIXELS / Math.max(result.width, result.height);
  canvas.width = Math.ceil(result.width * scale);
  canvas.height = Math.ceil(result.height * scale);
  const context = canvas.getContext("2d");
  context.scale(scale, scale);
  context.drawImage(image, 0, 0, result.width, result.height);
  context.lineWidth = LINE_WIDTH_CANVAS_PIXELS / scale;

  const hasMultipleFaces = result.faces.length > 1;
  const methodColor = METHOD_COLORS[result.method];
  const getBoxColor = (face) => (hasMultipleFaces && face === selectedFace ? SELECTION_COLOR : methodColor);
  for (const face of result.faces) {
    context.strokeStyle = getBoxColor(face);
    context.strokeRect(face.box.x, face.box.y, face.box.width, face.box.height);
    context.strokeStyle = methodColor;
    for (const eye of [face.right_eye, face.left_eye]) {
      drawCross(context, eye, face.eye_distance * CROSS_RADIUS_EYE_DISTANCES);
    }
    drawHeadPose(context, face);
  }

  const isVideoFrame = "frame" in result;
  if (!hasMultipleFaces && !isVideoFrame) return;
  for (const label of layOutLabels(result)) drawLabel(context, label, getBoxColor(label.face));
}

/**
 * Positions each face's number at the first corner of its box where it overlaps no earlier label.
 * @returns {{face: object, text: string, x: number, y: number, width: number, height: number}[]}
 *   Rectangles that lie entirely inside the image.
 */
export function layOutLabels(result) {
  const labels = [];
  for (const [index, face] of result.faces.entries()) {
    const { box } = face;
    const text = String(getFaceNumber(face, index));
    const height = computeLabelHeight(box, Math.max(result.width, result.height));
    const width = height * (PADDING_LABEL_HEIGHTS + DIGIT_WIDTH_LABEL_HEIGHTS * text.length);
    // The preferred positions are outside the box: above it, and then below it.
    const tops = [box.y - height, box.y + box.height, box.y, box.y + box.height - height];
    const lefts = [box.x, box.x + box.width - width];
    const candidates = tops.flatMap((top) =>
      lefts.map((left) => ({
        x: clampValue(left, 0, result.width - width),
        y: clampValue(top, 0, result.height - height),
        width,
        height,
      })),
    );
    const isUnoccupied = (candidate) => !labels.some((label) => isOverlapping(candidate, label));
    labels.push({ face, text, ...(candidates.find(isUnoccupied) ?? candidates[0]) });
  }
  return labels;
}

function computeLabelHeight(box, imageSide) {
  const legibleHeight = clampValue(
    box.width * LABEL_HEIGHT_BOX_WIDTHS,
    imageSide * MIN_LABEL_HEIGHT_IMAGE_SIDES,
    imageSide * MAX_LABEL_HEIGHT_IMAGE_SIDES,
  );
  return Math.min(legibleHeight, box.width * MAX_LABEL_HEIGHT_BOX_WIDTHS);
}

function drawLabel(context, { text, x, y, width, height }, color) {
  context.fillStyle = color;
  context.fillRect(x, y, width, height);
  context.fillStyle = LABEL_TEXT_COLOR;
  context.textAlign = "center";
  context.textBaseline = "middle";
  context.font = `bold ${height * FONT_SIZE_LABEL_HEIGHTS}px sans-serif`;
  context.fillText(text, x + width / 2, y + height * TEXT_MIDDLE_LABEL_HEIGHTS, width);
}

/** Draws a line from the nose in the direction that the head faces, projected onto the image. */
function drawHeadPose(context, { nose, yaw, pitch, roll, box }) {
  if (!nose || yaw === null || pitch === null) return;
  const length = box.width * HEAD_POSE_LENGTH_BOX_WIDTHS;
  const endX = length * Math.sin(toRadians(yaw)) * Math.cos(toRadians(pitch));
  const endY = -length * Math.sin(toRadians(pitch));
  context.save();
  context.translate(nose.x, nose.y);
  context.rotate(toRadians(roll));
  context.strokeStyle = HEAD_POSE_COLOR;
  context.stroke(new Path2D(`M0 0l${endX} ${endY}`));
  context.restore();
}

/** Draws a magnified, roll-aligned crop of one eye on a new canvas, with its pupil, iris and corners. */
export function drawEyeCrop(canvas, image, result, face, eye) {
  const context = canvas.getContext("2d");
  const scale = canvas.width / (face.eye_distance * EYE_CROP_WIDTH_EYE_DISTANCES);
  context.translate(canvas.width / 2, canvas.height / 2);
  context.scale(scale, scale);
  context.rotate(toRadians(-face.roll));
  context.translate(-eye.x, -eye.y);
  context.drawImage(image, 0, 0, result.width, result.height);
  context.strokeStyle = METHOD_COLORS[result.method];
  context.lineWidth = EYE_LINE_WIDTH_CANVAS_PIXELS / scale;
  drawCross(context, eye, EYE_CROSS_RADIUS_CANVAS_PIXELS / scale);
  if (eye.iris_radius === null) return;
  drawCircle(context, eye, eye.iris_radius);
  for (const corner of [eye.inner_corner, eye.outer_corner]) {
    if (corner) drawCircle(context, corner, EYE_CORNER_RADIUS_CANVAS_PIXELS / scale);
  }
}

function drawCross(context, { x, y }, radius) {
  context.stroke(new Path2D(`M${x - radius} ${y}h${2 * radius}M${x} ${y - radius}v${2 * radius}`));
}

function drawCircle(context, { x, y }, radius) {
  context.beginPath();
  context.arc(x, y, radius, 0, 2 * Math.PI);
  context.stroke();
}

function isOverlapping(first, second) {
  return (
    first.x < second.x + second.width &&
    second.x < first.x + first.width &&
    first.y < second.y + second.height &&
    second.y < first.y + first.height
  );
}

function clampValue(value, min, max) {
  return Math.max(min, Math.min(value, max));
}

function toRadians(degrees) {
  return (degrees * Math.PI) / 180;
}
