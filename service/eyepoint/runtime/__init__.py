"""Process and thread infrastructure: thread pools, fork safety and cancellation."""
