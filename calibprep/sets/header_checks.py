"""Compares a file's header with what the set should hold."""

import math

from calibprep.formats import FORMATS, ppm
from calibprep.formats.axes import size_of
from calibprep.problems import Problem, error, warning
from calibprep.problems.wording import dimensions
from calibprep.recipes.fields import MAX_SIDE
from calibprep.sets.inventory import DataFile, Inventory

_MAX_IMAGE_VALUES = 3 * MAX_SIDE**2


def header_problems(file: DataFile, inventory: Inventory, count: int | None) -> list[Problem]:
    """`count` is how many images a file should hold, if that is known."""
    if not file.header or not math.prod(file.header.shape):
        return []
    faults = _picture_faults if FORMATS[file.format].is_picture else _tensor_faults
    problems = faults(file, inventory)
    if math.prod(file.shape) > _MAX_IMAGE_VALUES or (
        inventory.layout and len(file.header.shape) < 2
    ):
        file.is_readable = False
        found = f"has the shape {dimensions(file.header.shape) or '()'}"
        message = f"{found}, expected images of up to {MAX_SIDE:,} a side"
        return problems or [error("wrong-shape", file.name, message, "Check that it holds images.")]
    if file.is_readable and count not in (None, file.count):
        message = f"holds a batch of {file.count}, but the others hold {count}"
        problems.append(error("wrong-shape", file.name, message, "Quantizers need equal batches."))
    if file.header.fortran:
        hint = "A reader that ignores the flag scrambles it. Save np.ascontiguousarray(x)."
        problems.append(warning("fortran-order", file.name, "is in Fortran order", hint))
    return problems


def _picture_faults(file: DataFile, inventory: Inventory) -> list[Problem]:
    if file.shape == inventory.shape:
        return []
    found, wanted = size_of(file.shape, "nhwc"), inventory.size
    if found == wanted:
        message = f"has {file.shape[2]} channels, but the others have {inventory.shape[2]}"
        return [error("wrong-shape", file.name, message, "Convert them all alike.")]
    message = f"it is {dimensions(found)}, expected {dimensions(wanted)} ({inventory.size_from})"
    is_larger = math.prod(found) > math.prod(wanted)
    hint = "The tool will resize it in its own way, not as your inference code does."
    if inventory.size_from == "the model's input":
        hint = "Build the set at the model's size."
    elif file.format == "ppm":
        message = f"{ppm.UNSAFE}: {message}" if file.is_readable else message
        hint = "It overruns the buffer." if is_larger else "It shears, or fills the buffer in part."
    file.is_readable = file.is_readable and file.is_photo  # which is still checked for damage
    return [error("oversized" if is_larger else "wrong-size", file.name, message, hint)]


def _tensor_faults(file: DataFile, inventory: Inventory) -> list[Problem]:
    assert file.header
    problems = []
    found, wanted = file.shape, inventory.shape
    message = f"holds samples of {dimensions(found)}, expected {dimensions(wanted)}"
    if found != wanted:
        other_layout = "nhwc" if inventory.layout == "nchw" else "nchw"
        if inventory.layout and found == inventory.form.in_layout(other_layout).shape:
            hint = "Transpose them: a reshape scrambles them."
            message = f"{message} ({inventory.layout.upper()})"
            problems.append(error("wrong-layout", file.name, message, hint))
        else:
            hint = "Make it at the model's size. If the expected size is wrong, give --size."
            problems.append(
                error("wrong-shape", file.name, f"{message} ({inventory.size_from})", hint)
            )
    dtype = file.header.dtype
    if dtype.name != inventory.dtype or not dtype.isnative:
        name = dtype.name if dtype.isnative else f"big-endian {dtype.name}"
        message, hint = f"holds {name}, expected {inventory.dtype}", "Cast it with astype."
        if dtype.name == "uint8":
            hint = "These are pixels, which a cast does not normalise. Build a set from the photos."
        problems.append(error("wrong-dtype", file.name, message, hint))
    return problems
