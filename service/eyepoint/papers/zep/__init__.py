"""Zero-crossing based encoded image projections (ZEP): steps, changes and experiment."""
