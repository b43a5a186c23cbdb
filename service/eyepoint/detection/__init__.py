"""Two-stage face detection: a proposal network, a refinement network, and the passes over them.

Points and vectors are complex numbers, x + yj, in image pixels unless stated otherwise.
An ROI (region of interest) is an `EyePair`, which fixes the center, scale and roll of a patch.
An eye vector points from a face's right eye to its left eye.
"""
