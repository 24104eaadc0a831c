"""Short videos, made and inspected with PyAV."""

from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np

from yoloe_cache.bundled import PICTURE


def write_video(path, frames=8):
    """The bundled picture, drifting, at 10 frames a second."""
    image = cv2.imread(str(PICTURE))
    codec = {"codec": "mjpeg", "pix_fmt": "yuvj420p", "options": {"qmax": "3"}}
    images = [np.roll(image, 2 * frame, axis=1) for frame in range(frames)]
    return encode(path, images, **(codec if Path(path).suffix == ".avi" else {}))


def numbered(count, width=64, height=48):
    """Images that all differ: a bar moves along the bottom, and the top left corner is red."""
    images = np.full((count, height, width, 3), 128, np.uint8)
    images[:, : height // 2, : width // 2] = 40, 40, 220
    for number, image in enumerate(images):
        image[-height // 4 :, number % width :][:, :4] = 255
    return list(images)


def encode(path, images, codec="libx264", rate=10, times=None, options=(), muxing=(), **fields):
    """`times` are in seconds, and `fields` are the encoder's."""
    tick = Fraction(1, 1000) if times else 1 / Fraction(rate)
    with av.open(str(Path(path).absolute()), "w", container_options=dict(muxing)) as file:
        stream = file.add_stream(codec, rate, dict(options))
        height, width, _ = images[0].shape
        fields = {"width": width, "height": height, "pix_fmt": "yuv420p", "time_base": tick} | fields
        for name, value in fields.items():
            setattr(stream.codec_context, name, value)
        for number, image in enumerate(images):
            frame = av.VideoFrame.from_ndarray(image, "bgr24")
            frame.pts, frame.time_base = round(times[number] / tick) if times else number, tick
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return str(path)


def add_silence(file, seconds):
    stream = file.add_stream("aac", 8000, layout="mono")
    frame = av.AudioFrame.from_ndarray(np.zeros((1, int(8000 * seconds)), np.float32), "fltp", "mono")
    frame.sample_rate, frame.pts = 8000, 0
    file.mux([*stream.encode(frame), *stream.encode()])


def probe(path):
    """Its length in seconds, and its frames."""
    with av.open(str(path)) as file:
        return file.duration / av.time_base, list(file.decode(video=0))
