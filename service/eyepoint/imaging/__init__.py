"""Coordinate transforms, grayscale conversion, and patch extraction from image pyramids."""
