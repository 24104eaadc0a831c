"""Running ONNX graphs, for the network and the text encoder alike."""

import os

# ONNX Runtime reports usage otherwise, from its import on. Ultralytics imports it too, for its own exports.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
