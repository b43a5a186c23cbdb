"""Video file and camera input and output. Only the command line uses this package."""
