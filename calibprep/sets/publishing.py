"""Makes a set appear whole or not at all.

A build works in a hidden, locked folder beside its output. The lock dies with its process, so an
unlocked folder of that name is debris.
"""

import os
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from calibprep.problems import DataError, StrPath, UsageError, warn, warning, writing
from calibprep.problems.wording import some
from calibprep.sets import manifest
from calibprep.sources import is_our_set
from calibprep.system import linux
from calibprep.system.files import checksum, is_left_by_replacing
from calibprep.targets import lists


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
        ours = {manifest.NAME, lists.NAME, *manifest.read(final).names_on_disk}
    except DataError as cause:
        message = f"has a manifest that {cause.problem.message}, so its own files are not known"
        raise UsageError(message, "Delete it yourself, or give another output.", output) from cause
    folders = {name.rpartition("/")[0] for name in ours}
    present = {path.relative_to(final).as_posix(): path.is_dir() for path in final.rglob("*")}
    ours.update(name for name in present if is_left_by_replacing(name, lists.NAME))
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
