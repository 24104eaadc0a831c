"""Short videos, made and inspected with PyAV."""

import struct
from fractions import Fraction
from pathlib import Path

import av
import av.bitstream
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


def remux(source, target, bitstream_filter="null"):
    with av.open(source) as old, av.open(target, "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        rewriter = av.bitstream.BitStreamFilterContext(bitstream_filter, old.streams.video[0], stream)
        for packet in old.demux():
            for rewritten in rewriter.filter(packet) if packet.size else []:
                rewritten.stream = stream
                new.mux(rewritten)


def retag(source, target, tag, value):
    """Copy an H.264 video with another colour tag and the same pixels."""
    names = {"colorspace": "matrix_coefficients", "color_trc": "transfer_characteristics"}
    remux(source, target, f"h264_metadata={names.get(tag, 'colour_primaries')}={value}")


def with_clean_aperture(mov, width, height, right, down):
    """Add a `clap` box to a MOV file whose index is last. The offsets are those of its centre."""
    data, box = bytearray(mov), struct.pack(">I4s8i", 40, b"clap", width, 1, height, 1, right, 1, down, 1)
    data = data.replace(b"clap", b"free")  # Uncompressed video has one already.
    starts = [data.rindex(name) - 4 for name in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd")]
    entry = starts[-1] + 16
    for start in (*starts, entry):
        struct.pack_into(">I", data, start, int.from_bytes(data[start : start + 4]) + len(box))
    return data[: entry + 86] + box + data[entry + 86 :]


def write_hdr(path, rgb, transfer, matrix):
    """Write BT.709 values in BT.2020, with 255 at 203 nits, and tag them with any `matrix`."""
    to_bt2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    nits = 203 * (rgb / 255) ** 2.4 @ to_bt2020.T + 1e-9
    if transfer == "pq":
        power = (nits / 10_000) ** 0.1593017578125
        signal = ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    else:
        scene = nits / 1000 * (nits @ [0.2627, 0.6780, 0.0593] / 1000)[..., None] ** (-1 / 6)
        bright = 0.17883277 * np.log(np.maximum(12 * scene, 1) - 0.28466892) + 0.55991073
        signal = np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)
    luma = signal @ [0.2627, 0.6780, 0.0593]
    blue, red = (signal[..., 2] - luma) / 1.8814, (signal[..., 0] - luma) / 1.4746
    planes = np.array([64 + 876 * luma, 512 + 896 * blue, 512 + 896 * red]).round().astype(np.uint16)
    frame = av.VideoFrame(*luma.shape[::-1], "yuv444p10le")
    for plane, values in zip(frame.planes, planes, strict=True):
        plane.update(np.pad(values, [(0, 0), (0, plane.line_size // 2 - frame.width)]))
    with av.open(path, "w") as file:
        stream = file.add_stream(
            "ffv1", 10, width=frame.width, height=frame.height, pix_fmt=frame.format.name
        )
        codec = stream.codec_context
        codec.colorspace, codec.color_primaries, codec.color_trc = matrix, 9, {"pq": 16, "hlg": 18}[transfer]
        file.mux([*stream.encode(frame), *stream.encode()])


def add_silence(file, seconds):
    stream = file.add_stream("aac", 8000, layout="mono")
    frame = av.AudioFrame.from_ndarray(np.zeros((1, int(8000 * seconds)), np.float32), "fltp", "mono")
    frame.sample_rate, frame.pts = 8000, 0
    file.mux([*stream.encode(frame), *stream.encode()])


def probe(path):
    """Its length in seconds, and its frames."""
    with av.open(str(path)) as file:
        return file.duration / av.time_base, list(file.decode(video=0))
