"""What a file is: by its suffix, so that a damaged image is reported, or else by its content."""

import re
from collections.abc import Callable
from typing import IO, Literal

from calibprep.formats.signatures import image_format
from calibprep.problems import Problem, warning
from calibprep.problems.wording import counted, some
from calibprep.sources.source import IMAGE_SUFFIXES, suffix_of
from calibprep.system.files import MIB, Opened

# `unread` is a picture in a format that we do not decode. `notes` may hold annotations.
Kind = Literal["image", "video", "unread", "archive", "notes", "other"]

_SUFFIXES: dict[Kind, str] = {
    "image": " ".join(IMAGE_SUFFIXES),
    "video": "mp4 m4v mov 3gp avi mkv webm mpg mpeg wmv flv mjpeg mjpg h264 264 h265 265 hevc",
    # The first row is raw camera files, most of which pose as TIFF.
    "unread": "dng nef nrw cr2 cr3 arw raf orf rw2 pef srw "
    "jp2 j2k j2c jpf jpx jxl jxr tga exr hdr pfm psd dcm dds pcx qoi sgi ras fits",
    "archive": "zip tar tgz tbz tbz2 txz tzst 7z rar",
    "notes": "json yaml yml txt data names",
    # Never looked into, as sidecar files come by the million.
    "other": "xml csv md npy npz pcd cache gz",
}
_KIND_OF_SUFFIX = {suffix: kind for kind, row in _SUFFIXES.items() for suffix in row.split()}
_COMPRESSED_TAR = re.compile(r"\.tar\.\w+$", re.IGNORECASE)

# What each kind of file that is not used is called, and what to do about it.
PASSED_OVER: dict[Kind, tuple[str, str]] = {
    "video": ("video", "To use videos too, give each as a source, or a pattern such as '*.mp4'."),
    "unread": ("picture", "The format is not read: convert such pictures to PNG or TIFF."),
    "archive": ("archive", "Give each archive as a source, not its folder."),
}

_HEAD_BYTES = 512
_VIDEO = re.compile(
    rb"....(?:ftyp(?!M4[AB] |crx )|moov|mdat)"  # MP4 and its kin, but for sound and Canon's raw
    rb"|\x1aE\xdf\xa3|RIFF....AVI |FLV\x01|0&\xb2u|DKIF|YUV4MPEG2|OggS.{25}theora|\x06\x0e\+4"
    rb"|\0\0\x01[\xb0\xb3\xba]"  # MPEG
    rb"|\0\0\0?\x01(?:[\x27\x47\x67]|\x09.\0|\x06\x05|[\x40\x46]\x01)"  # bare H.264 and H.265
    rb"|(?:....)?G[\x00-\x08\x40-\x5f].{186}(?:....)?G[\x00-\x08\x40-\x5f]"  # transport streams
    rb"|\s*--[^\n]*\nContent-[Tt]ype: image/jpeg",  # a network camera's stream
    re.DOTALL,
)
_UNREAD = re.compile(
    rb"\0\0\0\x0c(?:jP  |JXL )|\xffO\xffQ|v/1\x01|8BPS|#\?RADIANCE|qoif|.{128}DICM", re.DOTALL
)
_NEXT_JPEG = re.compile(rb"\xff\xd9\0{0,64}\xff\xd8\xff")


def kind_by_name(name: str) -> Kind | None:
    kind = _KIND_OF_SUFFIX.get(suffix_of(name))
    return "archive" if kind in (None, "other") and _COMPRESSED_TAR.search(name) else kind


def kind_by_content(stream: IO[bytes]) -> Kind | None:
    head = stream.read(_HEAD_BYTES)
    if image := image_format(head):
        is_video = image == "JPEG" and _is_motion_jpeg(head + stream.read(4 * MIB))
        return "video" if is_video else "image"
    if _VIDEO.match(head):
        return "video"
    return "unread" if _UNREAD.match(head) else None


def kind_of(name: str, open_file: Callable[[str], Opened]) -> Kind:
    if kind := kind_by_name(name):
        return kind
    try:
        with open_file(name)[0] as stream:
            return kind_by_content(stream) or "other"
    except MemoryError:
        raise
    except Exception:  # archives raise their own kinds
        return "other"


def passed_over(files: dict[Kind, list[str]], *kinds: Kind) -> list[Problem]:
    notes = []
    for kind in kinds:
        if names := sorted(files[kind]):
            noun, hint = PASSED_OVER[kind]
            message = f"{counted(len(names), noun)} passed over: {some(names)}"
            notes.append(warning("passed-over", "", message, hint))
    return notes


def _is_motion_jpeg(data: bytes) -> bool:
    """A photo can have a second picture behind it too, such as a gain map, but then it says so."""
    return b"MPF\0" not in data[: 1 << 17] and _NEXT_JPEG.search(data) is not None
