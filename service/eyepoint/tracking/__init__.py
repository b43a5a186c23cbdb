"""Tracks faces across video frames: track ids, filtered points and blink events.

`eyepoint.pipeline.video_pipeline` runs these modules in order. Points are complex numbers, x + yj,
in image pixels. A length in "eye distances" is relative to the face's frontal eye distance.
"""
