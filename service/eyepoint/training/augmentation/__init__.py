"""Samples and augments training patches with PyTorch, a whole batch at a time.

Face coordinates (u, v) are defined on the roll-aligned face. The origin is the midpoint of the
eyes, u increases toward the person's left eye, and v increases toward the chin. The unit is the
frontal eye distance: the eye distance that the head would have at zero yaw. A point is either a
pair of real tensors or one complex tensor, u + vj.

These conventions hold throughout the package, unless a name or a docstring gives another unit:

- Lengths are in frontal eye distances, angles in radians, and intensities from 0 to 255.
- In shapes, n is the number of patches, and h and w are the height and width of a patch.
- A shape is drawn from its signed distance field (`sdf`): the approximate distance to its outline,
  positive inside. The union of two shapes is the maximum of their fields, and the intersection is
  the minimum.
- Each random parameter is drawn once for each patch, as an (n, 1, 1) tensor. The draws use
  PyTorch's global generator, so reordering them changes the result of a seeded training run.
"""
