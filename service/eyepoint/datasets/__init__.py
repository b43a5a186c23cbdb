"""Labeled face datasets: label file readers, image corruptions and accuracy metrics.

A point is a complex number, x + yj, in image pixels. "Right" and "left" are the person's own.
"""
