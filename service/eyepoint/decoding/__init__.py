"""Decoding of image files to grayscale or RGB pixels, with one decoder for each format."""

from eyepoint.decoding.image_file import ImageFile

__all__ = ["ImageFile"]
