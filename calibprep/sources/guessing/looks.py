"""Whether a picture looks like a photo, or like something that was made from one."""

from typing import NamedTuple

import numpy as np

from calibprep import decoding
from calibprep.decoding.picture import Settings
from calibprep.problems import DataError
from calibprep.sources.source import Source
from calibprep.system.arrays import Array
from calibprep.system.files import MIB

_SIDE = 64  # of a thumbnail, and the number of rows that are read
_LARGEST_FILE = 64 * MIB
_MOST_PIXELS = 25_000_000
_FLAT_SHARE = 0.75
_FEW_COLOURS = 8
_MOST_COLOURS = 256


class Look(NamedTuple):
    size: tuple[int, int]
    is_label_map: bool
    is_plain: bool  # that, or depth, or a map after JPEG compression, but some photos too
    thumbnail: Array


def look_at(source: Source, name: str) -> Look | None:
    """None for a file that cannot be decoded. That is reported if the file is chosen."""
    from PIL import Image

    try:
        stream, size = source.open(name)
        with stream:
            data = stream.read(size) if size <= _LARGEST_FILE else b""
        # Any range will do for float samples, as they are only told from 8-bit ones.
        picture = decoding.open_picture(data, Settings(source_range=(0, 65535)), _MOST_PIXELS)
        pixels = picture.pixels(cover=(4 * _SIDE, 4 * _SIDE))
    except (DataError, OSError):
        return None
    rows = pixels[:: max(1, len(pixels) // _SIDE)].astype(np.int32)
    is_deep = picture.is_deep and not np.ptp(rows, axis=2).any()
    # JPEG cannot keep labels, and 8 bits of a deep picture look flat whatever it shows.
    is_label_map = picture.kind != "JPEG" and not picture.is_deep and _is_label_map(rows)
    is_plain = is_label_map or is_deep or _is_nearly_flat(rows)
    thumbnail = np.asarray(Image.fromarray(pixels).resize((_SIDE, _SIDE), Image.Resampling.BOX))
    return Look(picture.upright_size, is_label_map, is_plain, thumbnail.astype(np.int16))


def is_marked_copy(look: Look, photo: Look) -> bool:
    """The same detail nearly everywhere, but no mere duplicate: it is drawn on, or tinted."""
    slopes, others = (np.diff(each.thumbnail.sum(axis=2)) for each in (look, photo))
    has_detail = np.abs(others) > 6
    if has_detail.mean() < 0.25 or np.abs(look.thumbnail - photo.thumbnail).max() < 40:
        return False
    return bool((slopes * others > 0)[has_detail].mean() >= 0.85)


def _is_label_map(rows: Array) -> bool:
    """Flat areas of a few colours. A photo's background may be flat, but its subject is not."""
    colours = _packed(rows)
    values, counts = np.unique(colours, return_counts=True)
    is_flat = np.diff(colours, append=colours[:, -1:]) == 0
    if is_flat.mean() < _FLAT_SHARE or len(values) > _MOST_COLOURS:
        return False
    is_subject = colours != values[counts.argmax()]
    return len(values) <= _FEW_COLOURS or bool(is_flat[is_subject].mean() >= _FLAT_SHARE)


def _is_nearly_flat(rows: Array) -> bool:
    steps = np.abs(np.diff(rows, axis=1, append=rows[:, -1:])).max(axis=2)
    counts = np.unique(_packed((rows + 16) // 32), return_counts=True)[1]
    return bool((steps <= 2).mean() >= 0.4 and np.sort(counts)[-6:].sum() >= 0.8 * counts.sum())


def _packed(pixels: Array) -> Array:
    """One number for each colour."""
    colours: Array = pixels @ [1 << 16, 1 << 8, 1]
    return colours
