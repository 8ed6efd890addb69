import shutil
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from drawing import codes, picture, sources_of

import calibprep as cp
from calibprep.sources import Narrowing, open_sources

SMALL = cp.Recipe(width=8, height=8)


def write_clip(path, container="mp4", codec="mpeg4", prepare=lambda track: None, seed=0):
    Path(path).parent.mkdir(exist_ok=True)
    with av.open(str(path), "w", container) as file:
        track = file.add_stream(codec, Fraction(25))
        encoder = track.codec_context
        encoder.width, encoder.height, encoder.bit_rate = 64, 48, 4_000_000
        encoder.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        prepare(track)
        for number in range(4):
            frame = av.VideoFrame.from_ndarray(picture(seed + number, 64, 48), "rgb24")
            file.mux(track.encode(frame))
        file.mux(track.encode())


@pytest.mark.parametrize(
    ("container", "codec"),
    [
        ("3gp", "mpeg4"),
        ("mjpeg", "mjpeg"),
        ("mpjpeg", "mjpeg"),
        ("h264", "libx264"),
        ("mpegts", "mpeg2video"),
        ("matroska", "mpeg4"),
    ],
)
@pytest.mark.parametrize("name", ["recording", "recording.jpg"])
def test_a_video_is_known_by_its_content(container, codec, name):
    write_clip(name, container, codec)
    assert cp.build(name, "set", SMALL).count == 4


@pytest.mark.parametrize("source", ["in", "in/*.mp4", "in.zip", "in.tar.gz"])
def test_a_folder_or_a_pattern_of_videos_is_a_source(source):
    write_clip("in/a.mp4")
    write_clip("in/b.mp4", seed=10)
    Path("in/cut.mp4").write_bytes(Path("in/a.mp4").read_bytes()[:100])
    for kind in ("zip", "gztar"):
        shutil.make_archive("in", kind, "in")
    assert codes(cp.build(source, "set", SMALL).warnings) == ["bad-video"]
    assert sorted(sources_of("set")) == [f"{c}.mp4#00000{n}" for c in "ab" for n in range(4)]


def test_excluding_frames_keeps_the_clips_apart():
    write_clip("in/a.mp4")
    write_clip("in/b.mp4")
    source = open_sources("in", Narrowing(exclude=["a.mp4#00000[01]"]))
    with source.resources:
        assert source.clips == [range(2), range(2, 6)]


@pytest.mark.parametrize(
    ("matrix", "shown"),
    [  # a, b, c and d of the MP4 standard: the stored (x, y) is shown at (a x + c y, b x + d y)
        ((-1, 0, 0, 1), np.fliplr),
        ((1, 0, 0, -1), np.flipud),
        ((-1, 0, 0, -1), lambda pixels: np.rot90(pixels, 2)),
        ((0, 1, -1, 0), lambda pixels: np.rot90(pixels, -1)),  # a phone that is held upright
        ((0, -1, 1, 0), np.rot90),
        ((0, 1, 1, 0), lambda pixels: pixels.swapaxes(0, 1)),
    ],
)
def test_frames_are_turned_and_mirrored_as_a_player_does(matrix, shown):
    write_clip("clip.mp4")
    data, (a, b, c, d) = bytearray(Path("clip.mp4").read_bytes()), matrix
    at = data.index(b"tkhd") + 44
    data[at : at + 20] = (np.array([a, b, 0, c, d]) * 65536).astype(">i4").tobytes()
    Path("clip.mp4").write_bytes(data)
    expected = shown(picture(0, 64, 48))
    recipe = cp.Recipe(width=expected.shape[1], height=expected.shape[0], layout="nhwc")
    cp.build("clip.mp4", "set", recipe, select="first", count=1)
    assert np.abs(cp.BatchStream("set")[0][0] - expected.astype(int)).mean() < 12


def test_hdr_is_said():
    def hybrid_log_gamma(track):
        track.codec_context.color_trc = 18

    write_clip("clip.mp4", codec="libx264", prepare=hybrid_log_gamma)
    assert codes(cp.build("clip.mp4", "set", SMALL).warnings) == ["hdr-video"]


def test_an_old_pyav_is_refused(monkeypatch):
    write_clip("clip.mp4")
    monkeypatch.setattr(av, "__version__", "16.1.0")
    with pytest.raises(cp.CalibprepError, match=r"wrong colours.*av>=17"):
        cp.build("clip.mp4", "set", SMALL)


@pytest.mark.parametrize(
    ("container", "name"), [("mp4", "a.mp4"), ("matroska", "a.mkv"), ("avi", "a.avi")]
)
@pytest.mark.parametrize("is_of_track", [False, True])
def test_a_title_in_another_encoding_does_no_harm(container, name, is_of_track):
    def entitle(track):
        (track if is_of_track else track.container).metadata["title"] = "CafX de nuit"

    write_clip(name, container, prepare=entitle)
    written = Path(name).read_bytes()
    assert b"CafX" in written
    Path(name).write_bytes(written.replace(b"CafX", "Caf\xe9".encode("cp1252")))
    assert cp.build(name, "set", SMALL).count == 4
