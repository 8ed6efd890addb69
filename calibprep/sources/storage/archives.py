"""The files in a zip or tar file, without unpacking it.

Each open file has its own position and takes no lock, so threads and forks can share an archive.
"""

import errno
import io
import posixpath
import stat
import struct
import tarfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import IO, Any, cast

from calibprep.formats.picture_files import HEAD_BYTES, MAX_FILE_BYTES, image_format
from calibprep.problems import CalibprepError, DataError, warning
from calibprep.problems.wording import some
from calibprep.sources.source import is_visible, path_parts
from calibprep.sources.storage.spool import Spool
from calibprep.sources.storage.tree import FileKind, ListedTree, kind_by_name, kind_of
from calibprep.system.files import Opened, check_size

# Opens a part of the archive's own bytes, given its start and size.
Window = Callable[[int, int], Opened]

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # a zip member's mark, and its name's and extra's sizes
_NOT_READ = {b"7z\xbc\xaf": "7-Zip", b"Rar!": "RAR", b"(\xb5/\xfd": "Zstandard"}
_MOST_HOPS = 40
_SMALL_NOTES = 64 << 20


def open_archive(root: str, window: Window, size: int, resources: ExitStack) -> ListedTree:
    with _unpacking(root):
        mark = window(0, size)[0].read(4)
        if kind := _NOT_READ.get(mark):
            message = f"is packed with {kind}, expected a zip, or a tar with gzip, bzip2 or xz"
            raise DataError("bad-archive", root, message, "Unpack it, and give the folder.")
        is_zip = root.lower().endswith(".zip") or mark == b"PK\3\4"
        return _open_zip(root, window, size) if is_zip else _open_tar(root, window, size, resources)


def open_zip_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Opened:
    _check_method(member)
    try:
        return archive.open(member), member.file_size
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as cause:
        raise OSError(str(cause)) from cause


def data_start(archive: IO[bytes], member: zipfile.ZipInfo) -> int:
    """Gives the place of a zip member's bytes, which only its own header can tell."""
    archive.seek(member.header_offset)
    header = archive.read(_LOCAL_HEADER.size).ljust(_LOCAL_HEADER.size)
    mark, name_size, extra_size = _LOCAL_HEADER.unpack(header)
    if mark != b"PK\3\4":
        raise OSError("its header in the archive is damaged")
    return int(member.header_offset + _LOCAL_HEADER.size + name_size + extra_size)


def _open_zip(root: str, window: Window, size: int) -> ListedTree:
    with zipfile.ZipFile(window(0, size)[0]) as archive:
        listed = [(_clean(_zip_name(m)), m) for m in archive.infolist() if not m.is_dir()]
    members = {name: member for name, member in listed if is_visible(name)}

    def open_member(name: str) -> Opened:
        member = members[name]
        _check_method(member)
        start = data_start(window(0, size)[0], member)
        packed: Any = window(start, member.compress_size)[0]
        return cast(IO[bytes], _ZipMember(packed, "r", member)), member.file_size

    links = {
        name: _target(name, open_member(name)[0].read(4096).decode(errors="replace"))
        for name, member in members.items()
        if stat.S_ISLNK(member.external_attr >> 16)
    }
    kinds = {name: kind_of(name, open_member) for name in members if name not in links}
    return _with_links(root, kinds, links, [name for name, _ in listed], open_member)


class _ZipMember(zipfile.ZipExtFile):
    """Reports damage as any other file does."""

    def read(self, n: int | None = -1) -> bytes:
        try:
            return super().read(n)
        except (zipfile.BadZipFile, zlib.error, EOFError) as cause:
            raise OSError(errno.EIO, "it is damaged in the archive") from cause


def _open_tar(root: str, window: Window, size: int, resources: ExitStack) -> ListedTree:
    members: dict[str, tarfile.TarInfo] = {}
    kinds: dict[str, FileKind] = {}
    links: dict[str, str] = {}
    listed = []

    def scan(wanted: set[str]) -> Iterator[tuple[str, IO[bytes]]]:
        with _unpacking(root), tarfile.open(fileobj=window(0, size)[0]) as archive:
            for name in sorted(wanted, key=lambda name: members[name].offset):
                stream = _extracted(archive, members[name])
                head = stream.read(HEAD_BYTES)
                is_false_image = kinds[name] == "image" and not image_format(head)
                yield name, io.BytesIO(head if is_false_image else head + stream.read())

    whole = window(0, size)[0]
    with tarfile.open(fileobj=whole) as archive:
        # A compressed archive can only be read front to back.
        spool = Spool(scan, resources) if archive.fileobj is not whole else None
        for member in archive:
            if not is_visible(name := _clean(member.name)):
                continue
            if member.issym():
                links[name] = _target(name, member.linkname)
            elif member.islnk() and _clean(member.linkname) != name:
                links[name] = _clean(member.linkname)
            elif member.isfile():
                if spool:  # skipping means inflating
                    check_size(f"{root}/{name}", member.size, MAX_FILE_BYTES)
                members[name] = member
                kinds[name] = kind_of(name, lambda _: (_extracted(archive, member), 0))  # noqa: B023
                listed.append(name)
                if spool and kinds[name] == "notes" and member.size <= _SMALL_NOTES:
                    spool.keep(name, _extracted(archive, member))
        # tarfile takes a cut or damaged header for the end, which is really a block of zeros.
        archive.fileobj.seek(archive.offset)
        if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it has no end marker")

    def open_in_place(name: str) -> Opened:
        member = members[name]
        if member.issparse():
            return _extracted(tarfile.open(fileobj=window(0, size)[0]), member), member.size
        return window(member.offset_data, member.size)

    if spool:
        return _with_links(root, kinds, links, listed, spool.open, spool.prefetch)
    return _with_links(root, kinds, links, listed, open_in_place)


def _with_links(
    root: str,
    kinds: dict[str, FileKind],
    links: dict[str, str],
    listed: Collection[str],
    open_member: Callable[[str], Opened],
    prefetch_members: Callable[[Sequence[str]], None] | None = None,
) -> ListedTree:
    """A link is followed inside the archive. One that leads out of it is never followed."""
    targets = {name: _followed(name, links) for name in links}
    every_kind = dict(kinds)
    folders = {posixpath.dirname(name) for name in kinds} if links else set()
    lost = []
    for name, target in targets.items():
        if kind := kind_by_name(name) or kinds.get(target):
            every_kind[name] = kind
        elif not any(f"{folder}/".startswith(f"{target}/") for folder in folders):
            lost.append(name)

    def open_name(name: str) -> Opened:
        if (member := targets.get(name, name)) not in kinds:
            raise OSError(errno.EINVAL, "it is a link to a file that is not in the archive")
        return open_member(member)

    def prefetch(names: Sequence[str]) -> None:
        if prefetch_members:
            members = (targets.get(name, name) for name in names)
            prefetch_members([member for member in members if member in kinds])

    notes = []
    if repeated := sorted(name for name, count in Counter(listed).items() if count > 1):
        message = f"these files are in the archive twice, and the last is used: {some(repeated)}"
        notes.append(warning("repeated-entry", "", message))
    if lost:
        message = f"links that lead out of the archive are not followed: {some(sorted(lost))}"
        notes.append(warning("passed-over", "", message, "Pack them again with `tar -h`."))
    return ListedTree(root, every_kind, open_name, prefetch if prefetch_members else None, notes)


def _followed(name: str, links: dict[str, str]) -> str:
    for _ in range(_MOST_HOPS):
        name = links.get(name, name)
    return name


def _target(link: str, text: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(link), text))


def _extracted(archive: tarfile.TarFile, member: tarfile.TarInfo) -> IO[bytes]:
    return archive.extractfile(member) or io.BytesIO()


def _check_method(member: zipfile.ZipInfo) -> None:
    # Python inflates the other methods without any bound on the result.
    is_bounded = member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
    if member.flag_bits & 1 or not is_bounded:
        raise OSError("it is encrypted, or packed with another method than deflate")


@contextmanager
def _unpacking(path: str) -> Iterator[None]:
    try:
        yield
    except (CalibprepError, MemoryError):
        raise
    except Exception as cause:  # each compression method has its own kinds
        message = f"cannot be read as an archive ({str(cause).partition(':')[0]})"
        hint = "It may be cut short: fetch it again."
        raise DataError("bad-archive", path, message, hint) from cause


def _zip_name(member: zipfile.ZipInfo) -> str:
    """Many tools write UTF-8 names without the flag that says so."""
    if member.flag_bits & 0x800:
        return member.filename
    try:
        return member.filename.encode("cp437").decode()
    except UnicodeError:
        return member.filename


def _clean(name: str) -> str:
    return "/".join(path_parts(name))
