/** @file A scrolling chart of eye openness and blinks for one tracked face. */

const HISTORY_SECONDS = 8;
const MAX_OPENNESS = 0.5; // The top of the vertical axis.
const LINE_WIDTH_PIXELS = 2;
const EYE_COLORS = { right_eye: "#2979ff", left_eye: "#ff9100" };
const BLINK_COLOR = "#00c85366";

/** Holds the recent results of a stream, and the total blink count of each track. */
export class OpennessChart {
  #results = [];
  #blinkCounts = new Map();

  addResult(result) {
    this.#results = [...this.#results.filter(({ time }) => time > result.time - HISTORY_SECONDS), result];
    for (const { id } of result.blinks ?? []) this.#blinkCounts.set(id, this.getBlinkCount(id) + 1);
  }

  getBlinkCount(trackId) {
    return this.#blinkCounts.get(trackId) ?? 0;
  }

  /** Redraws `canvas` for one track. The latest frame is at the right edge. */
  drawTrack(canvas, trackId) {
    const context = canvas.getContext("2d");
    context.clearRect(0, 0, canvas.width, canvas.height);
    this.#drawBlinks(context, trackId);
    for (const eyeName of Object.keys(EYE_COLORS)) this.#drawOpenness(context, trackId, eyeName);
  }

  #drawBlinks(context, trackId) {
    const { width, height } = context.canvas;
    context.fillStyle = BLINK_COLOR;
    for (const blink of this.#results.flatMap(({ blinks }) => blinks ?? [])) {
      if (blink.id !== trackId) continue;
      const left = this.#convertTimeToX(blink.start, width);
      context.fillRect(left, 0, this.#convertTimeToX(blink.end, width) - left, height);
    }
  }

  /** The line has a gap wherever the face or its openness is missing. */
  #drawOpenness(context, trackId, eyeName) {
    const { width, height } = context.canvas;
    context.lineWidth = LINE_WIDTH_PIXELS;
    context.strokeStyle = EYE_COLORS[eyeName];
    context.beginPath();
    let hasPreviousPoint = false;
    for (const { time, faces } of this.#results) {
      const openness = faces.find((face) => face.id === trackId)?.[eyeName].openness ?? null;
      if (openness !== null) {
        const x = this.#convertTimeToX(time, width);
        const y = height * (1 - openness / MAX_OPENNESS);
        if (hasPreviousPoint) context.lineTo(x, y);
        else context.moveTo(x, y);
      }
      hasPreviousPoint = openness !== null;
    }
    context.stroke();
  }

  #convertTimeToX(timeSeconds, canvasWidth) {
    const ageSeconds = this.#results.at(-1).time - timeSeconds;
    return canvasWidth * (1 - ageSeconds / HISTORY_SECONDS);
  }
}
