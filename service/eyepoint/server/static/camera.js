/** @file Captures frames from the webcam. */

const JPEG_QUALITY = 0.9;

/**
 * Yields webcam frames until `signal` aborts. The camera is released however the iteration ends.
 * @param {AbortSignal} signal
 * @yields {{image: OffscreenCanvas, timeSeconds: number, jpeg: Blob}}
 */
export async function* captureFrames(signal) {
  const stream = await openCamera();
  const [track] = stream.getVideoTracks();
  const video = Object.assign(document.createElement("video"), { muted: true, playsInline: true, srcObject: stream });
  // Ends the wait for the next frame, which never arrives once the track has ended.
  let stopWaiting = () => {};
  let isDisconnected = false;

  function handleDisconnect() {
    isDisconnected = true;
    stopWaiting();
  }

  function waitForFrame() {
    return new Promise((resolve) => {
      stopWaiting = resolve;
      video.requestVideoFrameCallback(resolve);
    });
  }

  track.onended = handleDisconnect;
  signal.addEventListener("abort", () => {
    track.stop();
    stopWaiting();
  });
  try {
    video.play().catch(handleDisconnect);
    while (!signal.aborted) {
      if (!isDisconnected) await waitForFrame();
      if (signal.aborted) return;
      if (isDisconnected) throw new Error("The webcam was unplugged or turned off.");
      yield await encodeFrame(video);
    }
  } finally {
    track.stop();
  }
}

async function openCamera() {
  try {
    // Outside a secure context, `mediaDevices` is undefined and this throws a TypeError.
    return await navigator.mediaDevices.getUserMedia({ video: true });
  } catch {
    throw new Error("The webcam is not available. It needs your permission, and HTTPS or localhost.");
  }
}

async function encodeFrame(video) {
  const timeSeconds = performance.now() / 1000;
  const image = new OffscreenCanvas(video.videoWidth, video.videoHeight);
  image.getContext("2d").drawImage(video, 0, 0);
  const jpeg = await image.convertToBlob({ type: "image/jpeg", quality: JPEG_QUALITY });
  return { image, timeSeconds, jpeg };
}
