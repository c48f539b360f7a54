"""Steps a second of heteps and of TensorFlow's ParameterServerStrategy, side by side."""
