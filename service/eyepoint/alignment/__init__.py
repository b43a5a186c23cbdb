"""Aligned face crops: the presets that position them, and resampling."""
