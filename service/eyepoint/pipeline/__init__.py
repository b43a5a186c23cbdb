"""The internal pipelines: their stages in order, timing, and building the result."""
