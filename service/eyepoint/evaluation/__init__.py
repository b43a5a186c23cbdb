"""Measures accuracy on labeled datasets. No run-time code imports this package."""
