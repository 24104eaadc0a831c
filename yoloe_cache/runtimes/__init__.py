"""Running ONNX graphs, for the network and the text encoder alike."""
