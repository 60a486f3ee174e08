"""The steps and the levers of Keras 3."""
