"""Print each person's blinks in a video file or a camera stream, through a running service.

Usage: python blinks.py VIDEO_OR_CAMERA_INDEX [URL]
"""

import sys

import cv2

from eyepoint.client import Client

source, *optional_url = sys.argv[1:]
is_camera = source.isdecimal()
video = cv2.VideoCapture(int(source)) if is_camera else cv2.VideoCapture(source)
if not video.isOpened():
    sys.exit(f"Cannot open {source}.")
with Client(*optional_url) as client, client.stream() as stream:
    while (frame := video.read()[1]) is not None:
        # Without a timestamp, the service uses the frame's arrival time.
        time_seconds = None if is_camera else video.get(cv2.CAP_PROP_POS_MSEC) / 1000
        for blink in stream.update(frame, time_seconds, channels="bgr").blinks or ():
            print(f"id {blink.id}: {blink.eye}, {blink.start:.2f} to {blink.end:.2f} s", flush=True)
