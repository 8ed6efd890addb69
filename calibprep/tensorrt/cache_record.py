"""The record beside one of our caches. The cache itself says nothing of its model or its data."""

import json
import os
from pathlib import Path

import msgspec

from calibprep.models.model import load_model
from calibprep.problems import DataError, StrPath, reading
from calibprep.system.files import MIB, checksum, file_checksum, read_bytes, write_whole


class Record(msgspec.Struct, frozen=True):
    cache_checksum: str
    model: str
    model_checksum: str
    set: str
    set_fingerprint: str
    method: str
    input_ranges: dict[str, float]  # of the images. A first layer in float has none in the cache.
    left_out: list[str]  # the tensors that have no entry on purpose


def record_path(cache: StrPath) -> Path:
    return Path(f"{os.fspath(cache)}.calibprep.json")


def model_checksum(model: StrPath) -> str:
    """Gives the checksum of a model, with its external weights."""
    checksums = []
    for file in load_model(model).files:
        with reading(file):
            checksums.append(file_checksum(file))
    return checksum(" ".join(checksums).encode())


def write_record(cache: StrPath, record: Record) -> None:
    content = json.dumps(msgspec.structs.asdict(record), indent=2)
    write_whole(record_path(cache), f"{content}\n".encode())


def read_record(cache: StrPath) -> Record | None:
    path = record_path(cache)
    if not path.exists():
        return None
    try:
        return msgspec.convert(json.loads(read_bytes(path, 16 * MIB)), Record)
    except (ValueError, RecursionError, msgspec.ValidationError) as cause:
        message = f"cannot be read as a cache's record ({cause})"
        raise DataError("cache-record", path, message, "Copy it again, or delete it.") from cause
