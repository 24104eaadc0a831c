"""A short video of the bundled picture, drifting."""

import cv2
import numpy as np

from yoloe_cache.bundled import PICTURE


def write_video(path, frames=8):
    image = cv2.imread(str(PICTURE))
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"MJPG"), 10, image.shape[1::-1])
    for frame in range(frames):
        writer.write(np.roll(image, 2 * frame, axis=1))
    writer.release()
    return str(path)
