"""The events of TensorFlow, and the steps of a loop around a `GradientTape`."""
