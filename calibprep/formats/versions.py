"""What a manifest and a recipe file share: their format version, and a manifest's limit."""

from typing import Any

from calibprep.problems import DataError, StrPath
from calibprep.system.files import MIB
from calibprep.version import FORMAT_VERSION

MAX_MANIFEST_BYTES = 512 * MIB


def check_format_version(version: Any, file: StrPath) -> None:
    if type(version) is not int or version < 1:
        message = f"has the format_version {version!r}, expected a whole number"
        raise DataError("bad-manifest", file, message, "Restore the file, or make it again.")
    if version > FORMAT_VERSION:
        message = f"has format version {version}, newer than this calibprep's {FORMAT_VERSION}"
        raise DataError("newer-format", file, message, "Upgrade calibprep.")
