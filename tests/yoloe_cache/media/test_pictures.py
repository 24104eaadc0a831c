"""Still images of every depth and orientation, and what is drawn on them."""

import shutil
import threading
import tracemalloc
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import cv2
import matplotlib
import numpy as np
import pytest
from PIL import Image

from tests.yoloe_cache.labelling.test_labelling import detect
from yoloe_cache import Detector
from yoloe_cache.bundled import PICTURE
from yoloe_cache.detection import lettering
from yoloe_cache.detection.detections import Detections
from yoloe_cache.detection.masks import Mask
from yoloe_cache.labelling.labelled import Labelled
from yoloe_cache.labelling.writers.pictures import annotated
from yoloe_cache.media.frames import Frame
from yoloe_cache.media.pictures import Picture
from yoloe_cache.media.sources import Source
from yoloe_cache.media.stills.bit_depth import BitDepthWarning

RAMP = np.arange(256, dtype=np.uint8).reshape(8, 32, 1)[..., [0, 0, 0]]
RAMP[..., 1] = 255 - RAMP[..., 1]
FONT = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")


def saved(array, name="a.tif"):
    assert cv2.imwrite(name, array, [cv2.IMWRITE_TIFF_COMPRESSION, 1] if name.endswith(".tif") else [])
    return name


def with_alpha(array, alpha):
    return np.dstack([array, np.full(array.shape[:2], alpha, array.dtype)])


@pytest.mark.parametrize(
    ("deep", "guess"),
    [
        *((RAMP.astype(np.uint16) << bits - 8, f"taken for {bits}-bit") for bits in (8, 10, 12, 14)),
        (with_alpha(RAMP.astype(np.uint16) << 4, 65535), "taken for 12-bit"),
        (RAMP.astype(np.int16) << 7, "taken for 15-bit"),
        (RAMP.astype(np.int16) * 256 - np.int16(-32768), "-32768 as black"),
        (RAMP.astype(np.int32) * 100_000, "0 as black"),
        (RAMP.astype(np.float32), "255 as white"),
        (RAMP / 127.5 - 1, "-1 as black and 1 as white"),
    ],
)
def test_a_guessed_range_is_scaled_and_said(deep, guess):
    for image in (deep, saved(deep)):
        with pytest.warns(BitDepthWarning, match=guess):
            assert np.array_equal(Picture(image).pixels, RAMP)


@pytest.mark.filterwarnings("error")
def test_floats_up_to_one_need_no_guess_and_holes_do_not_count():
    floats = (RAMP / 255).astype(np.float32)
    floats[0, 0] = np.nan, np.inf, np.finfo(np.float32).min
    for image in (floats, saved(with_alpha(floats, 1))):
        assert np.array_equal(Picture(image).pixels, RAMP)
    assert np.array_equal(Picture(Image.fromarray(floats[..., 0])).pixels[..., 1], RAMP[..., 0])
    with pytest.raises(ValueError, match="16-bit or float"):
        Picture(floats.astype(complex))


@pytest.mark.filterwarnings("error::yoloe_cache.media.stills.bit_depth.BitDepthWarning")
@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_all_sixteen_bits_give_stocks_pixels(name, channels):
    from ultralytics.utils.patches import imread

    deep = np.random.default_rng(0).integers(0, 2**16, (16, 16, channels), np.uint16)
    deep[..., 3:] = 2**16 - 1
    saved(deep, name)
    assert np.array_equal(Picture(name).pixels, imread(name))


def test_twelve_bits_give_the_same_objects():
    pixels = cv2.imread(str(PICTURE))
    (deep, clean), errors = detect(saved(pixels.astype(np.uint16) * 16), str(PICTURE))
    assert deep["detections"] == clean["detections"] != [] and "a.tif were taken for 12-bit" in errors
    assert list(Detector("shapes").detect(pixels / 255, ["red circle"]).names) == ["red circle"]


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "avif"])
def test_every_orientation_is_made_upright(suffix):
    upright, exif = Image.open(PICTURE).resize((64, 48)), Image.Exif()
    for exif[0x0112], turn in enumerate([0, 3, 1, 5, 2, 6, 4], 2):
        upright.transpose(turn).save(f"a.{suffix}", exif=exif, quality=95)
        picture = Picture(f"a.{suffix}")
        assert np.abs(picture.pixels[..., ::-1].astype(int) - upright).mean() < 6 and not picture.is_portable


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "LA", "P", "1", "CMYK"])
def test_a_tiff_gives_its_first_page(mode):
    page = Image.open(PICTURE).convert(mode)
    page.save("a.tif", save_all=True, append_images=[page.rotate(180)])
    assert np.array_equal(Picture("a.tif").pixels[..., ::-1], page.convert("RGB"))


def test_only_plain_files_are_portable():
    Image.fromarray(RAMP).convert("CMYK").save("cmyk.jpg")
    others = saved(RAMP.astype(np.uint16) * 257, "deep.png"), saved(with_alpha(RAMP, 9), "alpha.png")
    assert all(Picture(image).is_portable for image in (PICTURE, saved(RAMP, "a.png")))
    assert not any(Picture(image).is_portable for image in (*others, "cmyk.jpg", saved(RAMP), RAMP))


def drawn(name, shape=(120, 320), masks=None):
    box = np.float32([[20, 40, 90, 100]])
    found = Detections(box, np.float32([0.5]), np.array([7]), np.array([name], object), shape, masks)
    picture = Picture(np.zeros((*shape, 3), np.uint8))
    return annotated(Labelled(Frame(Source("a.jpg", "a.jpg", "a"), picture), found))


@pytest.fixture
def fonts(monkeypatch, tmp_path):
    """The list of installed fonts, empty at first."""
    installed = []
    monkeypatch.setattr(lettering, "_installed_fonts", lambda: installed)
    monkeypatch.setenv("YOLOE_CACHE_WEIGHTS", str(tmp_path / "downloads"))
    cached = lettering.lettering, lettering._font_for, lettering._downloaded_font
    [function.cache_clear() for function in cached]
    yield installed
    [function.cache_clear() for function in cached]


def test_labels_are_drawn_in_a_font_that_has_their_letters(fonts):
    Path("damaged.ttf").write_text("no font")
    fonts += [Path("damaged.ttf"), FONT.with_name("cmr10.ttf"), FONT]
    assert len({drawn(name).tobytes() for name in ("круг", "шарф", "????", "class 7")}) == 4
    with pytest.warns(UserWarning, match="No font here has the letters of '圆'"):
        assert np.array_equal(drawn("圆"), drawn("class 7"))
    assert drawn("line\nbreak " * 50, (9, 9)).shape == (9, 9, 3)


def test_stocks_font_is_downloaded_if_none_has_the_letters(fonts, monkeypatch):
    from ultralytics.utils import ASSETS_URL

    assert f"{ASSETS_URL}/Arial.Unicode.ttf" == lettering.UNICODE_FONT_URL
    shutil.copy(FONT, "font.ttf")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=Path.cwd())) as server:
        monkeypatch.setattr(lettering, "UNICODE_FONT_URL", f"http://127.0.0.1:{server.server_port}/font.ttf")
        monkeypatch.delenv("YOLO_OFFLINE")
        threading.Thread(target=server.handle_request, daemon=True).start()
        assert not np.array_equal(drawn("круг"), drawn("class 7"))


def test_masks_take_no_memory_beyond_one_copy_of_the_picture():
    shape = 3000, 2000
    mask = Mask.of(0, 0, np.ones(shape, bool))
    tracemalloc.start()
    canvas = drawn("sky", shape, [mask])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert canvas[200:].any(2).all() and peak < 2.25 * canvas.nbytes
