"""Files in folders, on a disk, in an archive or on a server, and which kind each file is."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Literal, Protocol

from calibprep.formats.picture_files import image_format
from calibprep.problems import DataError, Problem, StrPath, reading, warning
from calibprep.problems.wording import counted, some
from calibprep.sources.source import IMAGE_SUFFIXES, Source, is_hidden, suffix_of
from calibprep.system.files import MIB, Opened, check_size, open_regular
from calibprep.system.text import decode_text

# `unread` is a picture in a format that we do not decode. `notes` may hold annotations.
FileKind = Literal["image", "video", "unread", "archive", "notes", "other"]

_SUFFIXES: dict[FileKind, str] = {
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
PASSED_OVER: dict[FileKind, tuple[str, str]] = {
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

_USUAL_ENDINGS = (".jpg", ".JPG", ".jpeg", ".JPEG", ".png")
_PERMISSIONS = "Check its permissions, and those of the folders above it."


# What a file is: by its suffix, so that a damaged image is reported, or else by its content.


def kind_by_name(name: str) -> FileKind | None:
    kind = _KIND_OF_SUFFIX.get(suffix_of(name))
    return "archive" if kind in (None, "other") and _COMPRESSED_TAR.search(name) else kind


def kind_by_content(stream: IO[bytes]) -> FileKind | None:
    head = stream.read(_HEAD_BYTES)
    if image := image_format(head):
        is_video = image == "JPEG" and _is_motion_jpeg(head + stream.read(4 * MIB))
        return "video" if is_video else "image"
    if _VIDEO.match(head):
        return "video"
    return "unread" if _UNREAD.match(head) else None


def kind_of(name: str, open_file: Callable[[str], Opened]) -> FileKind:
    if kind := kind_by_name(name):
        return kind
    try:
        with open_file(name)[0] as stream:
            return kind_by_content(stream) or "other"
    except MemoryError:
        raise
    except Exception:  # archives raise their own kinds
        return "other"


def passed_over(files: dict[FileKind, list[str]], *kinds: FileKind) -> list[Problem]:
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


# Files in folders, wherever they are kept, so that an archive gives what its folder gives.
#
# A path in an archive is spelt as if the archive were a folder: /data/export.zip/valid/a.jpg.


@dataclass
class Listing:
    """The files below one folder, by kind and relative to it."""

    files: dict[FileKind, list[str]] = field(default_factory=lambda: defaultdict(list))
    warnings: list[Problem] = field(default_factory=list)
    real_folders: set[str] = field(default_factory=set)
    # Sets of ours, which are passed over.
    sets: list[str] = field(default_factory=list)


class Tree(Protocol):
    @property
    def is_local(self) -> bool:
        """Whether its paths are real ones."""

    @property
    def is_forkable(self) -> bool: ...

    @property
    def is_sequential(self) -> bool:
        """Whether it is slow to open a file that was not prefetched."""

    def is_file(self, path: StrPath) -> bool: ...

    def is_folder(self, path: StrPath) -> bool: ...

    def entries(self, folder: StrPath) -> Iterable[str]: ...

    def listing(self, folder: StrPath) -> Listing: ...

    def open(self, path: StrPath) -> Opened: ...

    def prefetch(self, paths: Sequence[str]) -> None: ...


def source_in(tree: Tree, root: StrPath, names: list[str]) -> Source:
    base = os.path.join(os.path.abspath(root), "")

    def prefetch(wanted: Sequence[str]) -> None:
        tree.prefetch([base + name for name in wanted])

    return Source(
        names,
        lambda name: tree.open(base + name),
        prefetch=prefetch if tree.is_sequential else None,
        path_of=lambda name: base + name if tree.is_local else None,
        is_forkable=tree.is_forkable,
    )


def images_in(tree: Tree, root: StrPath, listing: Listing) -> Source:
    source = source_in(tree, root, listing.files["image"])
    source.warnings, source.folders = list(listing.warnings), set(listing.real_folders)
    return source


def text_in(tree: Tree, path: StrPath, limit: int) -> str:
    with reading(path):
        stream, size = tree.open(path)
        with stream:
            check_size(path, size, limit)
            return decode_text(stream.read(), path)


def head_of(tree: Tree, path: StrPath, length: int) -> bytes:
    """A file's first bytes, or none if it cannot be read."""
    try:
        with tree.open(path)[0] as stream:
            return stream.read(length)
    except OSError:
        return b""


def holds_our_set(tree: Tree, folder: StrPath) -> bool:
    head = head_of(tree, os.path.join(folder, "manifest.json"), 4096)
    return b'"generator":"calibprep"' in b"".join(head.split())


class ListedTree:
    """The files of an archive or a server, which were all listed when it was opened."""

    is_local = False

    def __init__(
        self,
        root: str,
        kinds: dict[str, FileKind],
        open_name: Callable[[str], Opened],
        prefetch_names: Callable[[Sequence[str]], None] | None = None,
        warnings: Sequence[Problem] = (),
        is_forkable: bool = True,
    ) -> None:
        self.root, self.is_forkable = root, is_forkable
        self.is_sequential = prefetch_names is not None
        self._kinds, self._warnings = kinds, warnings
        self._open_name, self._prefetch_names = open_name, prefetch_names
        self._entries = _entries_by_folder(kinds)

    def is_file(self, path: StrPath) -> bool:
        return self._name(path) in self._kinds

    def is_folder(self, path: StrPath) -> bool:
        return self._name(path) in self._entries

    def entries(self, folder: StrPath) -> Iterable[str]:
        return self._entries.get(self._name(folder), ())

    def listing(self, folder: StrPath) -> Listing:
        prefix = f"{self._name(folder)}/".lstrip("/")
        below = {
            name.removeprefix(prefix): kind
            for name, kind in self._kinds.items()
            if name.startswith(prefix)
        }
        listing = Listing(warnings=list(self._warnings))
        for name in below:
            inner = name.removesuffix("manifest.json")
            if inner.endswith("/") and holds_our_set(self, os.path.join(folder, inner)):
                listing.sets.append(inner)
        sets = tuple(listing.sets)
        for name, kind in below.items():
            if not name.startswith(sets):
                listing.files[kind].append(name)
        return listing

    def open(self, path: StrPath) -> Opened:
        if (name := self._name(path)) not in self._kinds:
            raise FileNotFoundError(path)
        return self._open_name(name)

    def prefetch(self, paths: Sequence[str]) -> None:
        if self._prefetch_names:
            self._prefetch_names([self._name(path) for path in paths if self.is_file(path)])

    def _name(self, path: StrPath) -> str:
        """A path that leads outside gets a name that no file has."""
        whole, inside = os.path.join(os.path.normpath(path), ""), os.path.join(self.root, "")
        return whole[len(inside) : -1].replace(os.sep, "/") if whole.startswith(inside) else ".."


def _entries_by_folder(names: Collection[str]) -> dict[str, set[str]]:
    entries: dict[str, set[str]] = {"": set()}
    for name in names:
        while name:
            name, _, entry = name.rpartition("/")
            is_known = name in entries
            entries.setdefault(name, set()).add(entry)
            if is_known:
                break
    return entries


class Disk:
    is_local, is_forkable, is_sequential = True, True, False

    def is_file(self, path: StrPath) -> bool:
        return os.path.isfile(path)

    def is_folder(self, path: StrPath) -> bool:
        return os.path.isdir(path)

    def entries(self, folder: StrPath) -> Iterable[str]:
        with suppress(OSError, ValueError):  # a listing reports it
            return os.listdir(folder)
        return ()

    def listing(self, folder: StrPath) -> Listing:
        return _list_below(folder)

    def open(self, path: StrPath) -> Opened:
        return open_regular(path)

    def prefetch(self, paths: Sequence[str]) -> None:
        pass


DISK = Disk()


def is_our_set(folder: StrPath) -> bool:
    return holds_our_set(DISK, folder)


def holds_our_data(folder: str) -> bool:
    """Whether it is a set, or the `images` folder in which some targets keep a set's data."""
    parent, name = os.path.split(folder)
    return is_our_set(folder) or (name == "images" and is_our_set(parent))


def real_folders(files: Iterable[StrPath]) -> set[str]:
    """The folders that hold these files, and the files that they are links to."""
    folders = set()
    for file in files:
        folders.add(os.path.dirname(file))
        if os.path.islink(file):
            folders.add(os.path.dirname(os.path.realpath(file)))
    return set(map(os.path.realpath, folders))


def is_denied(path: StrPath) -> bool:
    """`os.path.exists` says no as well for a file in a folder that may not be entered."""
    try:
        os.stat(path)
    except (OSError, ValueError) as cause:
        return isinstance(cause, PermissionError)
    return False


def check_allowed(path: StrPath) -> None:
    if is_denied(path):
        raise DataError("unreadable", path, "cannot be reached: Permission denied", _PERMISSIONS)


def _list_below(root: StrPath) -> Listing:
    base, real_root = os.path.join(os.path.abspath(root), ""), Path(os.path.realpath(root))
    listing, seen = Listing(), set()
    # Real folders go first, so that one reached by a link too keeps its own name.
    folders, links = [""], list[str]()
    while folders or links:
        folder = folders.pop() if folders else links.pop(links.index(min(links)))
        real = os.path.realpath(base + folder)
        leads_upward = folder and real_root.is_relative_to(real)
        if real in seen or leads_upward:
            continue
        seen.add(real)
        if folder and is_our_set(real):
            listing.sets.append(folder)
            continue
        images = listing.files["image"]
        images_before = len(images)
        try:
            with os.scandir(base + folder) as entries:
                for entry in entries:
                    if is_hidden(entry.name):
                        continue
                    name = folder + entry.name
                    if entry.is_file(follow_symlinks=False):
                        if name.endswith(_USUAL_ENDINGS):  # a short cut, for millions of files
                            images.append(name)
                        else:
                            _add_file(listing, name, entry, real)
                    elif entry.is_dir(follow_symlinks=False):
                        folders.append(name + "/")
                    elif os.path.isdir(entry):
                        links.append(name + "/")
                    elif os.path.isfile(entry) or not os.path.exists(entry):  # a dead link too
                        _add_file(listing, name, entry, real)
        except OSError as cause:
            message = f"this folder cannot be listed: {cause.strerror}"
            if not folder:
                raise DataError("unreadable", root, message, _PERMISSIONS) from cause
            listing.warnings.append(warning("unreadable", folder, message, _PERMISSIONS))
        if len(images) > images_before:
            listing.real_folders.add(real)
    listing.warnings.sort(key=lambda problem: problem.file)
    return listing


def _add_file(listing: Listing, name: str, entry: os.DirEntry[str], real_folder: str) -> None:
    kind = kind_of(entry.path, open_regular)
    listing.files[kind].append(name)
    if kind in ("image", "video"):
        listing.real_folders.add(real_folder)
        if entry.is_symlink():
            listing.real_folders.add(os.path.dirname(os.path.realpath(entry)))
