"""The IPD and ZEP papers, with one function for each step.

The steps are written in PyTorch so that each localizer exports as one ONNX graph, which the
service runs in a single call that releases the GIL. No run-time code imports this package.

Points are (x, y) in pixels. The origin is the top-left corner of the image, so the center of the
first pixel is (0.5, 0.5). Eyes are ordered right, left, from the subject's point of view.
"""
