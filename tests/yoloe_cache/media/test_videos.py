"""Videos as phones, camcorders and browsers write them, and the annotated ones that we write."""

import shutil
import socket
import struct
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from PIL import Image

from tests.support.videos import (
    add_silence,
    encode,
    numbered,
    probe,
    remux,
    retag,
    with_clean_aperture,
    write_hdr,
    write_video,
)
from tests.yoloe_cache.labelling.test_labelling import detect, pictures
from yoloe_cache.bundled import PICTURE
from yoloe_cache.media.frames import count_frames, read_frames
from yoloe_cache.media.kinds import WHOLE, Clip, looks_like_media
from yoloe_cache.media.pictures import Picture
from yoloe_cache.media.sources import Source
from yoloe_cache.media.video.decoding import Video
from yoloe_cache.media.video.writing import writing_video

NTSC = Fraction(30000, 1001)
OPEN_GOP = {"x264-params": "keyint=8:min-keyint=8:open-gop=1:bframes=3:b-adapt=0:scenecut=0"}
HEVC = {"codec": "libx265", "options": {"x265-params": "log-level=none:keyint=8:min-keyint=8"}}
UNEVEN = [n // 3 * 0.4 + n % 3 * 0.03 for n in range(30)]
KINDS = {
    "phone.mp4": {"options": OPEN_GOP, "rate": NTSC},
    "phone.3gp": {"codec": "mpeg4", "rate": 15},
    "ten bits.mov": HEVC | {"pix_fmt": "yuv420p10le"},
    "trimmed.mp4": {"options": OPEN_GOP, "times": [n / 10 - 0.3 for n in range(30)]},
    "uneven.mp4": {"options": OPEN_GOP, "times": UNEVEN},
    "uneven.mkv": HEVC | {"times": UNEVEN},
    "camcorder.mts": {"options": OPEN_GOP, "times": [600 + n / 25 for n in range(30)], "rate": 25},
    "disc.mpg": {"codec": "mpeg2video", "rate": 25, "max_b_frames": 2},
    "reordered.avi": {"options": OPEN_GOP},
    "browser.webm": {"codec": "libvpx", "times": UNEVEN, "muxing": {"live": "1"}},
    "timelapse.webm": {"codec": "libvpx-vp9", "rate": Fraction(1, 5), "gop_size": 8},
    "fast.mp4": {"rate": 240},
    "old.wmv": {"codec": "wmv2"},
    "old.flv": {"codec": "flv"},
}


def read(path, clip=WHOLE):
    return list(read_frames([Source(str(path), str(path), Path(path).stem)], Picture, clip))


def assert_alike(pixels, expected, tolerance=6):
    assert pixels.shape == expected.shape and np.abs(pixels.astype(int) - expected).mean() < tolerance


def rewritten(frames):
    with writing_video(Path("again.mp4")) as add:
        for frame in frames:
            add(frame.picture.pixels, frame.duration)
    return probe("again.mp4")


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", KINDS)
def test_a_clip_is_a_slice_of_the_whole_and_both_keep_their_length(name):
    kind = KINDS[name]
    whole = read(encode(name, numbered(30), **kind))
    rate = kind.get("rate", 10)
    times = np.array([time for time in kind.get("times", np.arange(30) / float(rate)) if time > -0.01])
    assert [frame.number for frame in whole] == [*range(len(times))]
    np.testing.assert_allclose([frame.seconds for frame in whole], times - times[0], atol=0.002)
    assert_alike(whole[-1].picture.pixels, numbered(30)[-1])
    length, frames = rewritten(whole)
    assert length == pytest.approx(times[-1] - times[0] + 1 / rate, abs=0.1 if "uneven" in name else 0.002)
    np.testing.assert_allclose([frame.time for frame in frames], times - times[0], atol=0.002)
    assert rewritten(read(name, Clip(stride=7)))[0] == pytest.approx(length, abs=0.002)
    for first in (5, 8, 15, 16, 17):
        start, end = whole[first].seconds, whole[25].seconds
        part, expected = read(name, Clip(3, start, end)), whole[first:25:3]
        assert [frame[2:4] for frame in part] == [frame[2:4] for frame in expected]
        assert [frame.picture.digest for frame in part] == [frame.picture.digest for frame in expected]
        assert [frame.picture.frame for frame in part] == [*range(len(part))]
    assert rewritten(part)[0] == pytest.approx(end - start, abs=0.002)


def test_frames_long_before_the_start_are_not_decoded(monkeypatch):
    encode("a.mp4", numbered(200), options=OPEN_GOP)
    decoded, decode = [], Video._decode
    monkeypatch.setattr(Video, "_decode", lambda *a: (decoded.append(1) or frame for frame in decode(*a)))
    assert [frame.number for frame in read("a.mp4", Clip(start=19.75))] == [198, 199] and len(decoded) < 12
    assert count_frames(Source("a.mp4", "a.mp4", "a"), Clip(4, 10, 18)) == 20


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_a_phones_video_is_upright(turns, mirrored):
    (image,) = numbered(1)
    data = bytearray(Path(encode("a.mp4", [image] * 2)).read_bytes())
    (a, b), (c, d) = np.linalg.matrix_power([[0, -1], [1, 0]], turns) * [-1 if mirrored else 1, 1] * 2**16
    struct.pack_into(">5i", data, data.rindex(b"tkhd") + 44, a, b, 0, c, d)  # The track's display matrix.
    Path("a.mp4").write_bytes(data)
    expected = np.rot90(image, turns)
    assert_alike(read("a.mp4")[1].picture.pixels, expected[:, ::-1] if mirrored else expected)


def test_a_camcorders_video_has_square_pixels_and_no_combs():
    fields = np.zeros((48, 48, 3), np.uint8)
    fields[::2] = 200
    interlaced = {"x264-params": "interlaced=1:tff=1"}
    encode("a.m2ts", [fields] * 4, rate=25, options=interlaced, sample_aspect_ratio=Fraction(4, 3))
    assert_alike(read("a.m2ts")[2].picture.pixels, np.full((48, 64, 3), 200))


@pytest.mark.slow
def test_joined_recordings_may_restart_their_clock_and_change_size():
    image = cv2.imread(str(PICTURE))
    parts = [Path(encode("part.ts", [one] * 3)).read_bytes() for one in (image, image[:, :240].copy())]
    Path("a.mts").write_bytes(b"".join(parts))
    frames = read("a.mts")
    assert [frame.picture.shape for frame in frames] == [(480, 640)] * 3 + [(480, 240)] * 3
    length, written = rewritten(frames)
    assert length == pytest.approx(0.6, abs=0.002)
    assert_alike(written[-1].to_ndarray(format="bgr24"), np.pad(image[:, :240], [(0, 0), (200, 200), (0, 0)]))
    assert all(line["detections"] for line in detect("a.mts", "--track", "--save-dir=out")[0][:3])


def test_colours_follow_the_videos_own_matrix():
    green = np.full((48, 64, 3), (30, 200, 40), np.uint8)
    with writing_video(Path("a.mp4")) as add:
        add(green, 1)
    luma = probe("a.mp4")[1][0].to_ndarray()[0, 0]
    assert luma == pytest.approx(16 + 219 / 255 * np.dot([0.0722, 0.7152, 0.2126], green[0, 0]), abs=1.5)
    assert_alike(read("a.mp4")[0].picture.pixels, green, 2.5)


@pytest.mark.slow
@pytest.mark.parametrize("tag", ["colorspace", "color_trc", "color_primaries"])
def test_a_stray_colour_tag_changes_nothing(tag):
    plain = probe(encode("plain.mp4", numbered(1)))[1][0].to_ndarray(format="bgr24", interpolation="BICUBIC")
    meaningful = {"colorspace": {1, 4, 7, 9, 10}, "color_trc": {16, 18}}.get(tag, set())
    for value in {*range(24), 200} - meaningful:
        retag("plain.mp4", "a.mp4", tag, value)
        assert np.array_equal(read("a.mp4")[0].picture.pixels, plain), value


@pytest.mark.parametrize("matrix", [9, 10, 14])
@pytest.mark.parametrize("transfer", ["pq", "hlg"])
def test_hdr_keeps_its_midtones_colours_and_highlights(transfer, matrix):
    ordinary = [(0, 0, 0), (40, 40, 40), (128, 128, 128), (180, 50, 50), (60, 170, 50), (50, 70, 180)]
    bright = [(level,) * 3 for level in (255, 330, 480)]  # From paper white to about 930 nits.
    write_hdr("a.mkv", np.array([ordinary + bright]).repeat(48, 0).repeat(16, 1), transfer, matrix)
    shown = read("a.mkv")[0].picture.pixels[40, 8::16, ::-1]
    np.testing.assert_allclose(shown[:6], ordinary, atol=4)
    white, lamp, sun = shown[6:, 1]
    assert 220 < white < lamp < sun < 255


@pytest.mark.slow
@pytest.mark.parametrize("turns", [0, 1])
@pytest.mark.parametrize("aspect", [1, 2])
@pytest.mark.parametrize("name", ["a.mov", "a.mkv"])
def test_a_containers_crop_comes_before_stretching_and_turning(name, aspect, turns):
    encode("whole.mov", numbered(2), sample_aspect_ratio=Fraction(aspect))
    data = bytearray(Path("whole.mov").read_bytes())
    (a, b), (c, d) = np.linalg.matrix_power([[0, -1], [1, 0]], turns) * 2**16
    struct.pack_into(">5i", data, data.rindex(b"tkhd") + 44, a, b, 0, c, d)
    Path("cropped.mov").write_bytes(with_clean_aperture(data, 40, 30, -5, 3))
    remux("cropped.mov", name)
    expected = read("whole.mov")[1].picture.pixels[12:42, 7 * aspect : 47 * aspect]
    for path in ("cropped.mov", name):
        assert np.array_equal(read(path)[1].picture.pixels, np.rot90(expected, turns))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("codec", "pix_fmt"),
    [("prores", "yuv422p10le"), ("dvvideo", "yuv420p"), ("png", "rgb24"), ("v210", "yuv422p10le")],
)
def test_a_crop_holds_for_editors_codecs_unless_it_is_impossible(codec, pix_fmt):
    encode("whole.mov", numbered(1, 720, 576), codec, 25, pix_fmt=pix_fmt, sample_aspect_ratio=Fraction(1))
    data, whole = Path("whole.mov").read_bytes(), read("whole.mov")[0].picture.pixels
    for aperture, expected in [((720, 300, 0, -18), whole[120:420]), ((4000, 3000, 0, 0), whole)]:
        Path("a.mov").write_bytes(with_clean_aperture(data, *aperture))
        assert np.array_equal(read("a.mov")[0].picture.pixels, expected)
    if codec != "dvvideo":  # Its pixels are never square.
        Path("a.mov").write_bytes(with_clean_aperture(data, 400, 300, 20, 18))
        assert np.array_equal(read("a.mov")[0].picture.pixels, whole[156:456, 180:580])


def test_a_gif_of_an_odd_size_keeps_its_delays():
    first, *others = (Image.fromarray(image[..., ::-1]) for image in numbered(3, 63, 47))
    first.save("a.gif", save_all=True, append_images=others, duration=[100, 700, 1500])
    frames = read("a.gif")
    assert np.array_equal(frames[2].picture.pixels, numbered(3, 63, 47)[2])
    length, written = rewritten(frames)
    assert length == pytest.approx(2.3) and (written[0].width, written[0].height) == (64, 48)


def test_the_last_frame_stays_while_the_sound_goes_on():
    with av.open(encode("mute.mp4", numbered(5))) as mute, av.open("a.mp4", "w") as file:
        stream = file.add_stream_from_template(mute.streams.video[0])
        add_silence(file, 2)
        for packet in mute.demux():
            if packet.size:
                packet.stream = stream
                file.mux(packet)
    assert rewritten(read("a.mp4"))[0] == pytest.approx(probe("a.mp4")[0], abs=0.13)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_a_cut_off_video_gives_its_frames_and_a_warning(name):
    noise = list(np.random.default_rng(0).integers(0, 255, (40, 48, 64, 3), np.uint8))
    data = Path(encode(name, noise, muxing={"movflags": "faststart"} if "mp4" in name else {})).read_bytes()
    Path(name).write_bytes(data[: len(data) // 2])
    with pytest.warns(UserWarning) as caught:
        assert 12 <= len(read(name)) <= 22
    assert f"'{name}' ended after" in str(caught[0].message)


def test_damage_in_the_middle_loses_only_some_frames():
    noise = list(np.random.default_rng(0).integers(0, 255, (40, 48, 64, 3), np.uint8))
    data = bytearray(Path(encode("a.mp4", noise, gop_size=5)).read_bytes())
    data[len(data) // 2 : len(data) // 2 + 5000] = bytes(5000)
    Path("a.mp4").write_bytes(data)
    with pytest.warns(UserWarning, match="is damaged"):
        frames = read("a.mp4")
    assert 30 <= len(frames) < 40 and frames[-1].seconds == 3.9


def test_sound_alone_is_no_video_even_with_a_cover():
    with av.open("song.mp4", "w") as file:
        cover = file.add_stream("mjpeg", width=64, height=48, pix_fmt="yuvj420p")
        cover.disposition = av.stream.Disposition.attached_pic.value
        add_silence(file, 1)
        file.mux([*cover.encode(av.VideoFrame.from_ndarray(numbered(1)[0], "bgr24")), *cover.encode()])
    Path("empty.mp4").touch()
    assert read("song.mp4")[0].cause == "it has sound but no video"
    assert "not a video" in read("empty.mp4")[0].cause


def test_a_playlist_opens_no_other_file_or_address():
    encode("other.ts", numbered(3))
    with socket.create_server(("127.0.0.1", 0)) as server:
        entries = "other.ts", f"http://127.0.0.1:{server.getsockname()[1]}/other.ts"
        lists = [f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{one}\n#EXT-X-ENDLIST\n" for one in entries]
        for text in (*lists, "ffconcat version 1.0\nfile other.ts\n"):
            Path("a.mp4").write_text(text)
            assert "not a video" in read("a.mp4")[0].cause
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize("name", ["concat:a|b.mp4", "%d.mp4", "-é 人?#.mp4", "\udce9.mp4"])
def test_file_names_stay_text(name):
    Path(encode("plain.mp4", numbered(2))).rename(name)
    frames = read(name)
    with writing_video(Path(name)) as add:
        add(frames[1].picture.pixels, 1)
    assert [frame.duration for frame in read(name)] == [1]


def test_a_tag_need_not_be_utf8():
    data = Path(encode("a.mov", numbered(2))).read_bytes()
    assert b"VideoHandler" in data
    Path("a.mov").write_bytes(data.replace(b"VideoHandler", "VidéoHandler".encode("latin-1")))
    assert len(read("a.mov")) == 2


def test_media_that_is_not_read_is_told_from_other_files():
    encode("tv.ts", numbered(9))
    Path("code.ts").write_text("Geometry = 1;\n" * 99)
    names = ["tv.ts", "code.ts", "a.CR2", "a.h264", "a.txt", "a.json"]
    assert [name for name in names if looks_like_media(name)] == ["tv.ts", "a.CR2", "a.h264"]


@pytest.mark.slow
def test_the_command_takes_a_stride_and_a_range():
    write_video("a.mp4", 12)
    pictures("b.jpg")
    lines, _ = detect("a.mp4", "b.jpg", "--stride=3", "--start=0:00:00.2", "--end=1", "--save-dir=out")
    assert [line.get("frame") for line in lines] == [2, 5, 8, None] and lines[0]["detections"]
    data, (length, frames) = Path("out/images/a.mp4").read_bytes(), probe("out/images/a.mp4")
    assert length == pytest.approx(0.8) and [frame.format.name for frame in frames] == ["yuv420p"] * 3
    assert data.index(b"avc1") < data.index(b"mdat")
    assert "no frame between 90 s and its end, at 1.2 s" in detect("a.mp4", "--start=1:30", status=1)[1]
    assert "must be later" in detect("a.mp4", "--start=2", "--end=1", status=1)[1]
    for time in ("nan", "-1", "1:75", "1:2:3:4"):
        assert "h:mm:ss" in detect("a.mp4", f"--start={time}", status=2)[1]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_plays_the_output_to_its_end():
    from playwright.sync_api import sync_playwright

    rewritten(read(encode("a.mkv", numbered(30, 63, 47), "ffv1", rate=NTSC), Clip(stride=4)))
    Path("a.html").write_text('<video src="again.mp4" muted></video>')
    play = """video => new Promise((done, fail) => {
        video.onended = () => done([video.duration, video.videoWidth]); video.play().catch(fail) })"""
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(Path("a.html").absolute().as_uri())
        assert page.locator("video").evaluate(play) == pytest.approx([1.001, 64], abs=0.002)
