"""What an array's axes mean. Every guess about that is here, for where no model says it."""

from typing import NamedTuple

from calibprep.system.arrays import Shape

_GREY_OR_COLOUR = {1, 3}
_CHANNEL_COUNTS = {1, 3, 4}
_LONGEST_PICTURE = 16  # times its shorter side, as a line of text is


def size_of(shape: Shape, layout: str) -> tuple[int, int]:
    height, width = shape[1:] if layout == "nchw" else shape[:2]
    return width, height


def channels_of(shape: Shape, layout: str) -> int:
    return shape[0 if layout == "nchw" else 2]


def shape_of(size: tuple[int, int], channels: int, layout: str) -> Shape:
    width, height = size
    return (channels, height, width) if layout == "nchw" else (height, width, channels)


def looks_like_an_image(shape: Shape) -> bool:
    """Whether it has three axes, with a photo's number of channels at one end."""
    return len(shape) == 3 and not _CHANNEL_COUNTS.isdisjoint({shape[0], shape[2]})


def may_be_grey(shape: Shape) -> bool:
    """Whether it has a picture's two sides. A table of scores or boxes is far longer than wide."""
    return len(shape) == 2 and max(shape) <= _LONGEST_PICTURE * min(shape)


def layout_of(shape: Shape) -> str:
    """Guesses the layout of three axes. The channels are 1, 3 or 4, or else the shorter end."""
    first, _, last = shape
    if first in _GREY_OR_COLOUR:
        return "nchw"
    return "nhwc" if last in _CHANNEL_COUNTS or last < first else "nchw"


def image_shape(file_shape: Shape) -> Shape:
    """Gives the shape of one image in a file. Without an axis of channels, images are grey."""
    if len(file_shape) > 3 or looks_like_an_image(file_shape):
        return file_shape[-3:]
    return (1, 1, 1, *file_shape[-2:])[-3:]


class AxisHints(NamedTuple):
    """What is known of a file besides its shape."""

    rank: int | None = None  # of one sample, if a model says
    may_be_anything: bool = False  # otherwise it is expected to hold images
    is_alone: bool = True  # whether it is its input's only file


def sample_shape(file_shape: Shape, hints: AxisHints) -> Shape:
    """Gives the shape of one sample in a file of a set's main input."""
    if hints.rank is not None and hints.rank != 3:
        return file_shape[max(0, len(file_shape) - hints.rank) :]
    is_free = hints.may_be_anything and hints.rank is None
    if _holds_clips(file_shape, is_free):
        return file_shape[1:]
    if is_free and len(file_shape) < 4:
        return file_shape[1:] if _is_a_stack(file_shape, hints.is_alone) else file_shape
    return image_shape(file_shape)


def _holds_clips(file_shape: Shape, is_free: bool) -> bool:
    """Whether five axes are clips, and not batches of images that were stacked."""
    if len(file_shape) < 5:
        return False
    ends_in_an_image = not _GREY_OR_COLOUR.isdisjoint({file_shape[-3], file_shape[-1]})
    return not ends_in_an_image or (is_free and file_shape[1] > 1)


def _is_a_stack(file_shape: Shape, is_alone: bool) -> bool:
    """Whether a file is a stack of matrices, such as grey images or spectrograms."""
    return len(file_shape) == 3 and is_alone and not looks_like_an_image(file_shape)


def may_be_clips(file_shape: Shape) -> bool:
    """Whether a file of stacked batches could as well hold clips with their frames first."""
    return len(file_shape) > 4 and 1 not in file_shape[:-3]


def is_batch_of_one(shape: Shape, rank: int | None, if_unknown: bool) -> bool:
    """Whether a leading 1 is a batch axis. `rank` is that of one sample, if a model says."""
    return shape[:1] == (1,) and (if_unknown if rank is None else len(shape) > rank)


def shows_a_batch(shapes: list[Shape]) -> bool:
    """An image with a fourth axis of 1 shows that all of a sample's arrays are a batch of one."""
    return any(len(shape) > 3 and shape[0] == 1 for shape in shapes)
