"""Writes finished samples into data files, and makes the set appear whole or not at all.

Whether a sample is used is decided in order, after a worker has made it. So each worker writes
into the slot that its sample will have if all before it are used, and `keep` closes the gaps.
"""

import os
import shutil
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from xxhash import xxh3_128

from calibprep.formats import FORMATS
from calibprep.problems import DataError, StrPath, UsageError, warn, warning, writing
from calibprep.problems.wording import some
from calibprep.sets import manifest
from calibprep.sets.manifest import File
from calibprep.sources import is_our_set
from calibprep.system import linux
from calibprep.system.arrays import Array, Sample, Shape
from calibprep.system.files import MIB, checksum, file_checksum, is_left_by_replacing
from calibprep.system.workers import Workers
from calibprep.targets.rules import LIST_NAME, StoredInput, archive_for, file_names, member_name
from calibprep.targets.table import Target

_UNIX = 3  # which a zip names as its maker, on any system


class SampleChecksums(NamedTuple):
    checksum: str
    file_checksums: list[str]  # by input, if each of its files holds this sample alone


class SetWriter:
    """Writes a set's data files, with `per_file` samples in each, or all in one for None."""

    def __init__(
        self,
        folder: Path,
        output: StrPath,
        target: Target,
        columns: list[StoredInput],
        per_file: int | None,
    ) -> None:
        self._output, self._per_file = output, per_file
        self._folder, self._archive = folder, archive_for(target, columns)
        self.names = partial(file_names, target, columns)
        self._inputs = [
            _InputWriter(folder, column, per_file, partial(self._name, at))
            for at, column in enumerate(columns)
        ]
        self._kept: list[SampleChecksums] = []

    def put(self, slot: int, sample: Sample) -> SampleChecksums:
        """Writes one sample in its stored form. It is safe on any thread or forked process."""
        arrays = [np.asarray(sample[files.form.name], order="C") for files in self._inputs]
        mark = sample_checksum([checksum(array) for array in arrays])
        with writing(self._output):
            marks = [files.put(slot, a) for files, a in zip(self._inputs, arrays, strict=True)]
        return SampleChecksums(mark, list(filter(None, marks)))

    def keep(self, slot: int, written: SampleChecksums) -> None:
        """Make this slot's sample the set's next. Slots are kept in rising order."""
        if slot != len(self._kept):
            with writing(self._output):
                for files in self._inputs:
                    files.move(slot, len(self._kept))
        self._kept.append(written)

    def finish(self, count: int, workers: Workers) -> list[File]:
        """Keep the first `count` samples. Gives the files, by number and then by input."""
        per_file = self._per_file or count

        def finish_files(number: int) -> list[File]:
            names = self.names(number)
            if self._per_file == 1:
                return list(map(File, names, self._kept[number].file_checksums))
            for files in self._inputs:
                files.seal(number, per_file)
            return [File(name, file_checksum(self._folder / name)) for name in names]

        sealers = Workers(1 if self._per_file == 1 else workers.count)
        numbers = range(count // per_file)
        with writing(self._output), sealers.in_order(finish_files, numbers, 64) as results:
            files = [file for group in results for file in group]
            if self._archive:
                self._pack(self._archive, [file.name for file in files])
            _delete_others(
                self._folder, {self._archive} if self._archive else {f.name for f in files}
            )
        return files

    def _name(self, at: int, number: int) -> str:
        return self.names(number)[at]

    def _pack(self, archive_name: str, names: list[str]) -> None:
        """Zips the files without dates, and uncompressed, so that one sample can be read alone."""
        import zipfile

        with zipfile.ZipFile(self._folder / archive_name, "w") as archive:
            for name, files in zip(names, cycle(self._inputs)):
                path = self._folder / name
                member = zipfile.ZipInfo(member_name(archive_name, name, files.form.name))
                member.file_size, member.create_system = path.stat().st_size, _UNIX
                with path.open("rb") as data, archive.open(member, "w") as packed:
                    shutil.copyfileobj(data, packed, MIB)
                path.unlink()


class _InputWriter:
    """Writes the data files of one input."""

    def __init__(
        self, folder: Path, column: StoredInput, per_file: int | None, name: Callable[[int], str]
    ) -> None:
        self.folder, self.form, self.name, self._per_file = folder, column.stored, name, per_file
        self._column, self._format = column, FORMATS[column.format]
        self.header = self._header_for(per_file or 0)

    def put(self, slot: int, array: Array) -> str | None:
        """Writes one array. Gives the file's checksum, if this sample is all that it holds."""
        data = memoryview(self._format.encode(array)) if self._format.encode else array.data
        if self._per_file != 1:
            with self._opened_at(slot) as stream:
                stream.write(data)
            return None
        with open(self._path(slot), "wb") as stream:
            linux.reserve(stream.fileno(), 0, len(self.header) + data.nbytes)
            stream.write(self.header)
            stream.write(data)
        digest = xxh3_128(self.header)
        digest.update(data)
        return digest.hexdigest()

    def move(self, slot: int, new_slot: int) -> None:
        if self._per_file == 1:
            os.replace(self._path(slot), self._path(new_slot))
            return
        with self._opened_at(slot) as old, self._opened_at(new_slot) as new:
            new.write(old.read(self.form.nbytes))

    def seal(self, number: int, count: int) -> None:
        """Give a file of several samples its header and its length."""
        with open(self._path(number), "r+b") as stream:
            stream.write(self._header_for(count))
            stream.truncate(len(self.header) + count * self.form.nbytes)

    def _header_for(self, count: int) -> bytes:
        return self._format.header(file_shape(self._column, count), self.form.dtype)

    def _path(self, number: int) -> str:
        name = self.name(number)
        if "/" in name:
            (self.folder / name).parent.mkdir(exist_ok=True)
        return f"{self.folder}/{name}"

    def _opened_at(self, slot: int) -> IO[bytes]:
        number, place = divmod(slot, self._per_file) if self._per_file else (0, slot)

        def creating(path: str, flags: int) -> int:
            return os.open(path, flags | os.O_CREAT, 0o666)

        stream = open(self._path(number), "r+b", opener=creating)  # noqa: SIM115
        start = stream.seek(len(self.header) + place * self.form.nbytes)
        linux.reserve(stream.fileno(), start, self.form.nbytes)
        return stream


def file_shape(column: StoredInput, count: int) -> Shape:
    shape = column.stored.shape
    return shape if FORMATS[column.format].is_picture else (count, *shape)


def sample_checksum(marks: list[str]) -> str:
    """Joins the checksums of a sample's arrays into one."""
    return marks[0] if len(marks) == 1 else checksum("".join(marks).encode())


def _delete_others(folder: Path, names: set[str]) -> None:
    """Deletes what was written for samples that were not kept."""
    for parent, _, files in os.walk(folder, topdown=False):
        prefix = "" if parent == str(folder) else f"{os.path.basename(parent)}/"
        for name in files:
            if prefix + name not in names:
                os.unlink(os.path.join(parent, name))
        if prefix and not os.listdir(parent):
            os.rmdir(parent)


# Makes a set appear whole or not at all.
#
# A build works in a hidden, locked folder beside its output. The lock dies with its process, so an
# unlocked folder of that name is debris.


@contextmanager
def publishing(output: StrPath, force: bool) -> Iterator[Path]:
    """Gives a hidden folder to fill, which becomes `output` if the block succeeds."""
    final = Path(os.path.realpath(output))
    if os.path.ismount(final) or _holds_working_folder(final):
        message = "is the working folder or a mount point, so a set cannot take its place"
        raise UsageError(message, "Give a new folder inside it.", output)
    mark = checksum(os.fsencode(final.name))[:8]
    work = final.parent / f".{final.name[:50]}.{mark}.calibprep-work"
    new = work / f"{os.urandom(4).hex()}.new"  # so that debris that stays is never in the way
    with _locked(work, output):
        try:
            with writing(output):
                _clear(work, final)
                _check_replaceable(output, final, force)
                new.mkdir()
                _copy_access(final, new)
            yield new
            with writing(output):
                _check_replaceable(output, final, force)
                if not final.exists():
                    new.rename(final)
                elif not linux.exchange(new, final):
                    final.rename(new.with_suffix(".old"))
                    new.rename(final)
        finally:
            with suppress(OSError):
                _clear(work, final)


def check_space(folder: Path, output: StrPath, needed: int) -> None:
    usage = shutil.disk_usage(folder)
    if usage.total and needed > usage.free:  # some network file systems report no size
        message = f"needs {needed / 1e6:,.0f} MB, but {usage.free / 1e6:,.0f} MB are free"
        raise DataError("no-space", output, message, "Make room, or lower --count.")


def _check_replaceable(output: StrPath, final: Path, force: bool) -> None:
    if not final.exists() or (final.is_dir() and not any(final.iterdir())):
        return
    if not is_our_set(final):
        message = "exists, and is not a set that calibprep wrote"
        raise UsageError(message, "Give a new or empty folder. --force replaces only sets.", output)
    if not force:
        raise UsageError("already holds a set", "Add --force to replace it.", output)
    try:
        ours = {manifest.NAME, LIST_NAME, *manifest.read(final).names_on_disk}
    except DataError as cause:
        message = f"has a manifest that {cause.problem.message}, so its own files are not known"
        raise UsageError(message, "Delete it yourself, or give another output.", output) from cause
    folders = {name.rpartition("/")[0] for name in ours}
    present = {path.relative_to(final).as_posix(): path.is_dir() for path in final.rglob("*")}
    ours.update(name for name in present if is_left_by_replacing(name, LIST_NAME))
    others = [name for name, is_dir in present.items() if name not in (folders if is_dir else ours)]
    if others:
        message = f"holds files that calibprep did not write: {some(sorted(others))}"
        raise UsageError(message, "Move them out, or give another output.", output)


def _holds_working_folder(folder: Path) -> bool:
    with suppress(FileNotFoundError):  # the working folder has been deleted
        return Path.cwd().is_relative_to(folder)
    return False


def _copy_access(old: Path, new: Path) -> None:
    """Gives the new folder the old one's owner, group and access, so that it stays private."""
    if not old.exists() or sys.platform == "win32":
        return
    status = old.stat()
    for owner in (-1, status.st_uid):  # only root may give a folder away
        with suppress(OSError):
            os.chown(new, owner, status.st_gid)
    shutil.copystat(old, new)
    if new.stat().st_gid != status.st_gid:  # another group must not get that one's rights
        new.chmod(stat.S_IMODE(status.st_mode) & ~stat.S_IRWXG)


def _clear(work: Path, final: Path) -> None:
    for old in work.glob("*.old"):
        if old.with_suffix(".new").exists() and not final.exists():
            old.rename(final)  # stopped between the two renames
    for debris in [*work.glob("*old"), *work.glob("*new")]:
        shutil.rmtree(debris, ignore_errors=True)
        if debris.exists():
            warn(warning("left-behind", str(debris), "cannot be deleted", "Delete it yourself."))


@contextmanager
def _locked(work: Path, output: StrPath) -> Iterator[None]:
    from filelock import FileLock, Timeout

    path = work / "lock"
    with writing(output):
        work.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path, blocking=False)
        try:
            lock.acquire()
        except (Timeout, FileNotFoundError):  # the second, if that build is just clearing up
            hint = "Wait for that build to end, or give another output."
            raise DataError("output-busy", output, "another build is writing it", hint) from None
    try:
        yield
    finally:
        if sys.platform == "win32":  # which cannot delete an open file
            lock.release()
        with suppress(OSError):
            path.unlink(missing_ok=True)
            work.rmdir()
        lock.release()
