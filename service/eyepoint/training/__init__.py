"""Model training. It needs the `train` extra, and inference never imports its submodules.

Start at `pipeline`, which runs these steps for `eyepoint train`:

1. `checks` validates the output directory and the labels.
2. `networks.*`, `ipd` and `zep` each define one model's samples, targets and loss. `loop` and
   `optimizer` minimize that loss, and `trainer` adds fine-tuning from the bundled weights.
3. `export` converts the model to ONNX, and quantizes the convolutional networks to int8.
4. `threshold_search` and `calibration` fit thresholds and confidence on the calibration split.
5. `validation` compares the new model with the one that it replaces.

A 2-D point is a complex number x + iy, with y pointing down. Face coordinates (u, v) have their
origin at the midpoint of the eyes, with u toward the person's left eye and v toward the chin.
Their unit is the frontal eye distance: the eye distance that the head would show without yaw.
"""

DEFAULT_BATCH_SIZE = 128
