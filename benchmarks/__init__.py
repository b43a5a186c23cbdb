"""Speed, accuracy and endurance benchmarks, and the inputs and launchers that the tests share."""
