"""The convolutional networks: layers, training samples and losses."""
