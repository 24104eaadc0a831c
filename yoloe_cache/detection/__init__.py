"""From classes and an image to `Detections`, on any runtime."""
