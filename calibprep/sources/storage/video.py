"""The frames of videos, each handed on as a PPM file."""

import io
import struct
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import IO, Any

from calibprep.formats.picture_files import ppm_header
from calibprep.problems import DataError, Problem, UsageError, reading, warning
from calibprep.sources.source import Source
from calibprep.sources.storage.spool import Spool
from calibprep.system.arrays import Array
from calibprep.system.libraries import require

OLDEST_AV = 17  # older ones ignore a clip's colour matrix and range

# No playlists: a file of that kind makes FFmpeg open other files and URLs.
_CONTAINERS = (
    "mov,matroska,avi,mpeg,mpegts,mpegvideo,asf,flv,h264,hevc,m4v,mjpeg,ivf,ogg,mxf,yuv4mpegpipe"
)
_MOTION_JPEG = (b"\xff\xd8", b"--")  # bare, or as a camera sends it: FFmpeg needs to be told
_HDR_CURVES = {16: "PQ", 18: "HLG"}  # by FFmpeg's numbers for transfer characteristics


def open_videos(files: Source, resources: ExitStack) -> Source:
    """The frames of a source whose names are videos. A bad one among several is passed over."""
    av = require("av", "video", "reading a video")
    if _major_version(av) < OLDEST_AV:
        message = f"PyAV {av.__version__} gives wrong colours, expected {OLDEST_AV} or newer"
        raise UsageError(message, f"Run `pip install 'av>={OLDEST_AV}'`.")
    if files.prefetch:
        files.prefetch(files.names)
    videos, failures = {}, []
    for name in sorted(files.names):
        try:
            videos[name] = _Video(av, files, name)
        except DataError as cause:
            failures.append(cause)
    if not videos:
        raise failures[0]

    def scan(wanted: set[str]) -> Iterator[tuple[str, IO[bytes]]]:
        numbers_in = defaultdict(list)
        for frame_name in wanted:
            name, _, digits = frame_name.rpartition("#")
            numbers_in[name].append(int(digits))
        for name, numbers in numbers_in.items():
            for number, pixels in videos[name].frames(sorted(numbers)):
                data = ppm_header(pixels.shape, "uint8") + pixels.tobytes()
                yield _frame_name(name, number), io.BytesIO(data)

    spool = Spool(scan, resources)
    source = Source([], spool.open, prefetch=spool.prefetch, folders=files.folders)
    source.is_forkable = files.is_forkable
    source.warnings += files.warnings
    source.warnings += [replace(cause.problem, severity="warning") for cause in failures]
    for name, video in videos.items():
        source.clips.append(range(len(source.names), len(source.names) + video.length))
        source.names += [_frame_name(name, number) for number in range(video.length)]
        source.warnings += video.warnings
    return source


def _major_version(av: Any) -> int:
    return int(av.__version__.split(".")[0])


def _frame_name(video: str, number: int) -> str:
    return f"{video}#{number:06d}"


class _Video:
    def __init__(self, av: Any, files: Source, name: str) -> None:
        self._av, self._files, self._name = av, files, name
        self.warnings: list[Problem] = []
        with self._opened() as (container, track):
            packets = [
                (packet.pts, packet.is_keyframe)
                for packet in container.demux(track)
                if packet.size and not packet.is_discard
            ]
            # AVI has no presentation times, and a transport stream cannot be sought exactly.
            has_times = all(time is not None for time, _ in packets)
            can_seek = has_times and container.format.name.startswith(("mov", "matroska"))
            curve = _HDR_CURVES.get(track.codec_context.color_trc)
        if not packets:
            message = "is a video with no readable frames"
            raise DataError("bad-video", name, message, "It may be cut short: check that it plays.")
        if curve:
            message = f"is HDR ({curve}) and is not tone-mapped, so its frames come out washed out"
            hint = "Convert it to SDR first, unless the model will get such frames too."
            self.warnings.append(warning("hdr-video", name, message, hint))
        self.length = len(packets)
        self._times = sorted(time for time, _ in packets) if can_seek else []
        self._key_times = sorted(time for time, is_key in packets if is_key) if can_seek else []

    def frames(self, numbers: list[int]) -> Iterator[tuple[int, Array]]:
        """Those of the frames, in rising order, that can be decoded."""
        with self._opened() as (container, track):
            track.codec_context.thread_type = "AUTO"
            find = self._seeking if self._times else self._counting
            for number, frame in find(container, track, numbers):
                if not frame.is_corrupt:
                    yield number, _as_shown(frame)

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, Any]]:
        with reading(self._name):
            file = self._files.open(self._name)[0]
        with file:
            try:
                kind = "mjpeg" if file.read(64).lstrip().startswith(_MOTION_JPEG) else None
                file.seek(0)
                options = {"format_whitelist": _CONTAINERS}
                # A title may be in any encoding. PyAV 19 allows for that, and has no such option.
                lenient = {"metadata_errors": "replace"} if _major_version(self._av) < 19 else {}
                with self._av.open(file, "r", kind, options=options, **lenient) as container:
                    yield container, container.streams.video[0]
            except MemoryError:
                raise
            except (self._av.FFmpegError, OSError, IndexError) as cause:
                reason = getattr(cause, "strerror", "no video track")
                message = f"cannot be read as a video ({reason})"
                hint = "It may be cut short: check that it plays."
                raise DataError("bad-video", self._name, message, hint) from cause

    def _decoded(self, container: Any, track: Any) -> Iterator[Any]:
        for packet in container.demux(track):
            with suppress(self._av.InvalidDataError):  # the frames behind a damaged one may be fine
                yield from packet.decode()

    def _counting(
        self, container: Any, track: Any, numbers: list[int]
    ) -> Iterator[tuple[int, Any]]:
        wanted = set(numbers)
        for number, frame in enumerate(self._decoded(container, track)):
            if number in wanted:
                yield number, frame
            if number == numbers[-1]:
                return

    def _seeking(self, container: Any, track: Any, numbers: list[int]) -> Iterator[tuple[int, Any]]:
        """Jumps ahead wherever a key frame lies between two wanted frames."""
        frames, frame = self._decoded(container, track), None
        for number in numbers:
            time = self._times[number]
            key = bisect_right(self._key_times, time) - 1
            if key > 0 and (frame is None or self._key_times[key] > frame.pts):
                container.seek(self._key_times[key], stream=track)
                frames, frame = self._decoded(container, track), None
            if frame is None or frame.pts < time:
                frame = next((f for f in frames if f.pts is not None and f.pts >= time), None)
            if frame is not None and frame.pts == time:
                yield number, frame


def _as_shown(frame: Any) -> Array:
    """RGB pixels, turned and mirrored as a player shows them."""
    pixels: Array = frame.to_ndarray(format="rgb24")
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return pixels
    # The stored point (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    rightward, downward = a, d
    if abs(b) > abs(a):
        pixels, rightward, downward = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if downward < 0 else 1, :: -1 if rightward < 0 else 1]
