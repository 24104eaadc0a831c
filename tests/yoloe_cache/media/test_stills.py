"""Each kind of still image gives what a viewer shows, and so does its copy in a data set."""

import io
import struct
from pathlib import Path
from types import SimpleNamespace

import av
import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.support.processes import run_python
from yoloe_cache.bundled import PICTURE
from yoloe_cache.labelling.writers import image_files
from yoloe_cache.media.frames import Frame
from yoloe_cache.media.pictures import Picture, UnreadableImageError
from yoloe_cache.media.sources import Source
from yoloe_cache.media.stills.decoding import TruncatedImageWarning

PHOTO = Image.open(PICTURE).convert("RGB").resize((128, 96))
RGB = np.asarray(PHOTO)
DEEP = RGB.astype(np.uint16) * 257
ALPHA = np.repeat(np.uint8([0, 128, 255]), 32)[:, None].repeat(128, 1)
RGBA = np.dstack([RGB, ALPHA])


def seen(image):
    return Picture(image).pixels[..., ::-1]


def distance(image, expected):
    return np.abs(seen(image).astype(int) - expected)


def on_white(image):
    return np.asarray(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")))[
        ..., :3
    ]


def tiff(bands, planar=False, **options):
    options = {"photometric": "rgb", "planarconfig": "separate" if planar else "contig", **options}
    tifffile.imwrite("a.tif", np.moveaxis(bands, 2, 0) if planar else bands, **options)
    return "a.tif"


def written(name, data):
    Path(name).write_bytes(data)
    return name


def encoded(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@pytest.mark.slow
@pytest.mark.parametrize("compression", [None, "lzw", "zstd", "lzma"])
@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("bands", [RGB, DEEP, np.float32(RGB / 255), np.float16(RGB / 255)])
def test_a_tiffs_type_layout_and_compression_make_no_difference(bands, planar, compression):
    assert np.array_equal(seen(tiff(bands, planar, compression=compression, tile=(32, 48))), RGB)
    for photometric, count, extras in [("rgb", 4, 1), ("rgb", 5, 2), ("minisblack", 8, 7)]:
        more = np.dstack([bands, *[bands[::-1, :, 0]] * (count - 3)])
        file = tiff(more, planar, compression=compression, photometric=photometric, extrasamples=[0] * extras)
        assert np.array_equal(seen(file), RGB)


def test_a_tiffs_other_colour_models_are_converted():
    assert distance(tiff(RGB, compression="jpeg"), RGB).mean() < 4
    tifffile.imwrite("a.tif", ~DEEP[..., 0], photometric="miniswhite")
    assert np.array_equal(seen("a.tif"), RGB[..., [0, 0, 0]])
    PHOTO.convert("1").save("fax.tif", compression="group4")
    assert np.array_equal(seen("fax.tif"), PHOTO.convert("1").convert("RGB"))
    PHOTO.convert("CMYK").rotate(90, expand=True).save("a.tif", tiffinfo={274: 6})
    assert np.array_equal(seen("a.tif"), RGB)


@pytest.mark.parametrize("subifds", [0, 1])
def test_a_tiffs_thumbnail_is_passed_over(subifds):
    with tifffile.TiffWriter("a.tif") as file:
        file.write(RGB[::4, ::4], subfiletype=1, subifds=subifds, metadata=None)
        file.write(RGB, metadata=None)
    assert np.array_equal(seen("a.tif"), RGB)


def test_without_imagecodecs_common_tiffs_are_read_and_others_name_it():
    Path(tiff(DEEP, compression="lzw")).rename("deep.tif")
    Path(tiff(DEEP, True, compression="lzw")).rename("planar.tif")
    PHOTO.save("plain.tif", compression="tiff_lzw")
    PHOTO.save("a.png")
    code = """
import sys; sys.modules["imagecodecs"] = None
from yoloe_cache.media.pictures import Picture
for name in sys.argv[1:]:
    try:
        print(Picture(name).digest)
    except ValueError as error:
        print(error)
"""
    names = [str(Path(name).absolute()) for name in ("deep.tif", "plain.tif", "planar.tif")]
    *digests, refusal = run_python(code, *names).splitlines()
    assert digests == [Picture("a.png").digest] * 2 and "LZW, needs imagecodecs" in refusal


def test_a_dng_is_developed_and_turned_and_never_stands_for_its_thumbnail():
    large = np.asarray(PHOTO.resize((512, 384)))
    linear = np.uint16((large / 255) ** 2.2 * 65535)
    mosaic = linear[..., 1].copy()
    mosaic[::2, ::2], mosaic[1::2, 1::2] = linear[::2, ::2, 0], linear[1::2, 1::2, 2]
    with tifffile.TiffWriter("a.dng") as file:
        tags = [(50706, "B", 4, (1, 4, 0, 0)), (274, "H", 1, 6), (50728, "2I", 3, (1,) * 6)]
        file.write(RGB, subfiletype=1, subifds=1, extratags=tags, metadata=None)
        pattern = [(33421, "H", 2, (2, 2)), (33422, "B", 4, (0, 1, 1, 2))]
        file.write(mosaic, photometric="cfa", extratags=pattern, metadata=None)
    assert np.corrcoef(seen("a.dng").ravel(), np.rot90(large, -1).ravel())[0, 1] > 0.95
    with pytest.raises(UnreadableImageError, match="raw file"):
        seen(written("cut.dng", Path("a.dng").read_bytes()[:-200_000]))


@pytest.mark.parametrize("suffix", ["png", "tif", "webp", "avif", "jp2", "tga"])
def test_transparent_pixels_are_white(suffix):
    Image.fromarray(RGBA).save(name := f"a.{suffix}", lossless=True, exact=True, quality=100)
    assert distance(name, on_white(Image.open(name))).max() <= 1 and seen(name)[:30].min() >= 254


@pytest.mark.parametrize("mode", ["RGB", "L", "P", "1", "I;16", "LA"])
def test_a_pngs_other_kinds_of_transparency_count_too(mode):
    image = Image.fromarray(DEEP[..., 0]) if mode == "I;16" else Image.fromarray(RGBA).convert(mode)
    clear = {} if mode == "LA" else {"transparency": 0 if mode == "1" else image.getpixel((5, 5))}
    image.save("a.png", **clear)
    if mode == "I;16":
        expected = np.where(RGB[..., :1] == RGB[5, 5, 0], 255, RGB[..., :1])
    else:
        expected = on_white(Image.open("a.png"))
    assert max(distance(one, expected).max() for one in ("a.png", Image.open("a.png"))) <= 1


def test_alpha_means_the_same_in_memory_at_any_depth_premultiplied_or_turned():
    image, deep, exif = Image.fromarray(RGBA), RGBA.astype(np.uint16) * 257, Image.Exif()
    exif[0x0112] = 6
    image.rotate(90, expand=True).save("turned.png", exif=exif)
    cv2.imwrite("deep.png", deep[..., [2, 1, 0, 3]])
    masks = struct.pack("<4I", 0xFF0000, 0xFF00, 0xFF, 0xFF000000)
    header = struct.pack("<2s4I2i2HI20x", b"BM", 0, 0, 122, 108, 128, -96, 1, 32, 3) + masks + bytes(52)
    written("a.bmp", header + RGBA[..., [2, 1, 0, 3]].tobytes())
    for one in (image, image.convert("RGBa"), RGBA[..., [2, 1, 0, 3]], "turned.png", "deep.png", "a.bmp"):
        assert distance(one, on_white(image)).max() <= 2
    for bands, kind in [(deep, 2), (np.float32(RGBA / 255), 2), (np.asarray(image.convert("RGBa")), 1)]:
        assert distance(tiff(bands, True, extrasamples=[kind]), on_white(image)).max() <= 2
    assert np.array_equal(seen(np.dstack([RGB[..., ::-1], 0 * ALPHA])), RGB)


@pytest.mark.filterwarnings("error::yoloe_cache.media.stills.decoding.TruncatedImageWarning")
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK", "RGBA", "P"])
def test_ordinary_files_give_stocks_pixels(mode):
    from ultralytics.utils.patches import imread

    for kind in ["JPEG"] * (mode not in ("RGBA", "P")) + ["PNG"] * (mode != "CMYK"):
        for trailer in (b"", b"a motion photo's video \xff\xda"):
            name = written(f"a.{kind}", encoded(PHOTO.convert(mode), kind) + trailer)
            assert np.array_equal(Picture(name).pixels, imread(name))


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("lost", [1, 2, 8, 100])
def test_a_jpeg_is_read_as_far_as_it_goes(lost, progressive):
    thumbnail = b"Exif\0\0II*\0\x08\0\0\0" + bytes(6) + encoded(PHOTO.resize((8, 6)), "JPEG")
    name = written("a.jpg", encoded(PHOTO, "JPEG", progressive=progressive, exif=thumbnail)[:-lost])
    with pytest.warns(TruncatedImageWarning, match="a.jpg lacks its end"):
        assert np.array_equal(Picture(name).pixels, cv2.imread(name))
    assert not Picture(name).is_portable


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_jpeg_that_lost_much_of_its_picture_is_refused(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(PHOTO, "JPEG", exif=exif)
    with pytest.raises(UnreadableImageError, match="% of the picture, is missing"):
        seen(written("a.jpg", data[: len(data) // 2]))


def test_a_png_needs_its_pixels_but_not_its_last_chunk():
    data = encoded(PHOTO, "PNG")
    assert np.array_equal(seen(written("a.png", data[:-12])), RGB) and not Picture("a.png").is_portable
    for cut in (
        data[: len(data) // 2],
        encoded(PHOTO, "JPEG")[:200],
        encoded(PHOTO, "TIFF")[:5000],
        b"II",
        b"",
    ):
        with pytest.raises(UnreadableImageError, match="damaged"):
            seen(written("a.png", cut))


def heic(image):
    """pi-heif only decodes, so this moves one HEVC frame from an MP4 file into a HEIF one, turned once."""

    def box(kind, *parts):
        return struct.pack(">I4s", 8 + sum(map(len, parts)), kind) + b"".join(parts)

    with av.open("a.mp4", "w") as video:
        stream = video.add_stream("libx265", options={"x265-params": "log-level=none:bframes=0", "crf": "5"})
        stream.width, stream.height = image.size
        stream.codec_context.color_range = 1
        video.mux([*stream.encode(av.VideoFrame.from_image(image)), *stream.encode()])
    with av.open("a.mp4") as video:
        setup, frame = video.streams.video[0].codec_context.extradata, bytes(next(video.demux()))
    properties = (
        box(b"hvcC", setup),
        box(b"ispe", struct.pack(">3I", 0, *image.size)),
        box(b"colr", b"nclx", struct.pack(">3HB", 1, 13, 6, 0)),
        box(b"irot", b"\1"),
    )
    start = box(b"ftyp", b"heic", bytes(4), b"mif1heic")

    def meta(offset):
        return box(
            b"meta",
            bytes(4),
            box(b"hdlr", bytes(8), b"pict", bytes(13)),
            box(b"pitm", struct.pack(">IH", 0, 1)),
            box(b"iloc", struct.pack(">I5H2I", 0, 0x4400, 1, 1, 0, 1, offset, len(frame))),
            box(
                b"iinf", struct.pack(">IH", 0, 1), box(b"infe", struct.pack(">I2H", 2 << 24, 1, 0), b"hvc1\0")
            ),
            box(
                b"iprp",
                box(b"ipco", *properties),
                box(b"ipma", struct.pack(">2IH5B", 0, 1, 1, 4, 129, 2, 3, 132)),
            ),
        )

    return start + meta(len(start + meta(0)) + 8) + box(b"mdat", frame)


def test_a_heic_is_read_upright():
    assert distance(written("a.heic", heic(PHOTO)), np.rot90(RGB)).mean() < 5


@pytest.mark.filterwarnings("ignore::yoloe_cache.media.stills.decoding.TruncatedImageWarning")
@pytest.mark.parametrize(
    ("make", "is_copied"),
    [
        *(
            (lambda k=k: written(f"a.{k}", encoded(PHOTO, k)), True)
            for k in ("jpeg", "png", "tiff", "webp", "avif")
        ),
        *(
            (lambda k=k: written(f"a.{k}", encoded(Image.fromarray(RGBA), k)), False)
            for k in ("png", "tiff", "webp", "avif")
        ),
        (lambda: written("a.jpg", encoded(Image.fromarray(RGBA), "png")), False),
        (lambda: written("a.jpg", encoded(PHOTO, "jpeg")[:-8]), False),
        (lambda: written("a.jpg", heic(PHOTO)), False),
        (lambda: tiff(DEEP), True),
        (lambda: tiff(DEEP, True), False),
        (lambda: tiff(RGB, compression="zstd"), False),
        (lambda: tiff(np.float32(RGB / 255)), False),
        (lambda: tiff(np.dstack([RGB, RGB[..., :2]]), extrasamples=[0, 0]), False),
    ],
)
def test_ultralytics_sees_in_a_copy_what_the_model_saw_even_if_the_source_is_replaced(make, is_copied, capfd):
    from contextlib import nullcontext

    from ultralytics.data.utils import check_image
    from ultralytics.utils.patches import imread

    picture = Picture(name := make())
    written(name, b"its successor")
    labelled = SimpleNamespace(frame=Frame(Source(name, name, "a"), picture))
    folder = SimpleNamespace(writing=lambda name: nullcontext(Path(name)))
    pixels, _ = picture.pixels, capfd.readouterr()
    image_files.write_image(folder, copy := f"copy-{name}", labelled, image_files.suits_ultralytics)
    assert not capfd.readouterr().err
    assert check_image(copy) == ("", picture.shape)
    assert np.abs(imread(copy).astype(int) - pixels).mean() < 3
    assert (Path(copy).read_bytes() == picture.file_bytes) == is_copied
