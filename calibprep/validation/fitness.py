"""Whether a set suits its recipe, model and tool, and the command that repairs a faulty set."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple

from calibprep.formats import FORMATS
from calibprep.formats.axes import may_be_grey
from calibprep.models.model import Model
from calibprep.problems import DataError, Problem, UsageError, error, warning
from calibprep.problems.wording import counted
from calibprep.recipes.description import TENSOR_ASPECTS, as_flags, differences
from calibprep.recipes.fields import MAX_SIDE, PartialRecipe, merged, without
from calibprep.recipes.presets import doubts
from calibprep.recipes.recipe import Recipe, completed, fields_of, values_of
from calibprep.recipes.values import DTYPES, Values, channel_count, pixel_values
from calibprep.sampling.options import as_arguments
from calibprep.sets import manifest
from calibprep.sets.inventory import Expected, Inventory, files_in
from calibprep.sets.manifest import Manifest
from calibprep.sets.opening import surrounding_problems
from calibprep.sources import MAX_LIST_BYTES
from calibprep.sources.source import IMAGE_SUFFIXES, suffix_of
from calibprep.system.files import read_bytes
from calibprep.system.shell import shell_path, shell_word
from calibprep.targets import rules
from calibprep.targets.rules import LIST_NAME, list_problems
from calibprep.targets.table import PLAIN, TARGETS, Target

_LIST_CODES = ("list-", "missing-list")


def intended_recipe(inventory: Inventory, expected: Expected) -> Recipe:
    """Completes what the user says of the recipe from the manifest or the data."""
    base = fields_of(inventory.recipe) if inventory.recipe else _evident(inventory)
    stated = expected.fields
    if not (base | stated).get("scale") and stated.get("dtype") != "uint8":
        stated = without(stated, "dtype")  # a model says that it takes floats, but not which
    becomes_grey = stated.get("channels") == "gray" and base.get("channels") != "gray"
    return completed(merged(without(base, "mean", "std") if becomes_grey else base, stated))


def _evident(inventory: Inventory) -> PartialRecipe:
    width, height = (min(max(side, 1), MAX_SIDE) for side in inventory.form.size)
    fields: PartialRecipe = {"width": width, "height": height}
    if inventory.form.layout and not inventory.main.is_picture:
        is_grey = inventory.form.channels == 1
        fields |= {"layout": inventory.form.layout, "channels": "gray" if is_grey else "rgb"}
    return fields


def stored_values(inventory: Inventory, expected: Expected) -> Values | None:
    """The values that the stored numbers should be, if they are known."""
    if inventory.manifest and inventory.recipe:
        return values_of(inventory.manifest.stored_recipe)
    recipe = intended_recipe(inventory, expected)
    if inventory.main.is_picture:
        return pixel_values("gray" if inventory.form.shape[2] == 1 else "rgb")
    if expected.target and expected.target.normalises == "tool":
        was_built_for_it = inventory.manifest and inventory.manifest.tool == expected.target
        is_other_input = was_built_for_it and inventory.main.format != expected.target.format
        return None if is_other_input else pixel_values(recipe.channels)
    return values_of(recipe) if recipe.dtype else None


def stated_fill(inventory: Inventory, expected: Expected) -> tuple[int, int, int] | None:
    """Gives the padding to look for in the pixels. A set of ours records its own."""
    if inventory.recipe or not expected.fields.keys() & {"fit", "fill", "pad_value"}:
        return None
    recipe = intended_recipe(inventory, expected)
    return recipe.fill if recipe.fit == "letterbox" or recipe.crop_fraction > 1 else None


def fitness_problems(inventory: Inventory, expected: Expected) -> list[Problem]:
    content, target, problems = inventory.manifest, expected.target, []
    if content:
        problems += surrounding_problems(inventory, target or content.tool)
        target = target or (content.tool if content.target else None)
    if content and content.recipe:
        intended, dtype = intended_recipe(inventory, expected), expected.fields.get("dtype")
        if dtype not in (None, "uint8") and intended.scale is None:
            message = f"the set holds plain pixels, expected normalised {dtype} values"
            make = error if content.recipe.dtype else warning
            problems.append(make("no-values", "", message, "Build it with a --preset or --scale."))
        problems += departures(content, intended, is_converted=False)
    elif content and inventory.form.layout and not expected.model:
        problems += _form_problems(inventory, target or content.tool, expected.fields)
    if inventory.recipe or "scale" in expected.fields:
        problems += doubts(values_of(inventory.recipe or intended_recipe(inventory, expected)))
    if target:
        problems += target_problems(inventory, target)
    if inventory.form.dtype == "float64" or (
        not content and inventory.form.dtype in ("int32", "int64")
    ):
        make = error if target and not content else warning
        message = f"the values are {inventory.form.dtype}, but models take {', '.join(DTYPES)}"
        problems.append(make("wrong-dtype", "", message, "Cast the arrays with astype."))
    if expected.model:
        problems += _model_problems(inventory, expected.model, expected.input_name)
    return problems + _batch_problems(inventory, target, expected.batch_size)


def _form_problems(inventory: Inventory, target: Target, stated: PartialRecipe) -> list[Problem]:
    """Compares a set of ours that has no recipe with the options that the user gave."""
    faults = []
    if "channels" in stated and channel_count(stated["channels"]) != inventory.form.channels:
        faults.append(("wrong-shape", stated["channels"]))
    if target.normalises == "data":
        if not target.layout and stated.get("layout") not in (None, inventory.form.layout):
            faults.append(("wrong-layout", stated["layout"].upper()))
        if stated.get("dtype") not in (None, inventory.form.dtype):
            faults.append(("wrong-dtype", str(stated["dtype"])))
    found = f"the samples are {inventory.form}"
    hint = "Make them in the model's form, or correct the options."
    return [error(code, "", f"{found}, expected {wanted}", hint) for code, wanted in faults]


def _model_problems(inventory: Inventory, model: Model, image: str | None) -> list[Problem]:
    content = inventory.manifest
    if content and content.inputs:
        served = [column.served for column in content.columns]
        return model.problems(served, inventory.form.name if content.recipe else None)
    if image is None:
        return model.problems([each.form for each in inventory.inputs])
    # The recipe's fields have compared the image already. Only an archive names other inputs.
    is_unnamed = inventory.others and not inventory.main.files[0].member
    if is_unnamed or len(model.inputs) == 1:
        return []
    return model.problems([each.form for each in inventory.others], known=[image])


def _batch_problems(
    inventory: Inventory, target: Target | None, batch_size: int | None
) -> list[Problem]:
    if batch_size is None:
        return []
    count, problems = inventory.main.count, []
    sizes = {file.count for file in inventory.main.files if file.is_readable} - {batch_size}
    if target and target.feeds_whole_files and sizes:
        message = f"{target.about} runs each file as a batch, of {max(sizes)} and not {batch_size}"
        problems.append(error("wrong-shape", "", message, "Build it at the model's batch size."))
    if 0 < count < batch_size:
        message = f"the set has {counted(count, 'image')}, too few for a batch of {batch_size}"
        problems.append(error("too-few", "", message, "Add images."))
    elif count % batch_size:
        message = f"{counted(count, 'image')} do not divide into batches of {batch_size}"
        hint = "A stream drops the rest, but some tools crash on it."
        problems.append(warning("remainder", "", message, hint))
    return problems


def departures(content: Manifest, recipe: Recipe, is_converted: bool) -> list[Problem]:
    """Finds where a set of ours differs from a recipe.

    `is_converted` is for a reader that gives it the recipe's layout, and pixels its values.
    """
    problems = []
    for aspect, built, wanted in differences(content.recipe, recipe):
        lacks_colour = aspect == "channels" and content.stored_recipe.channels == "gray"
        if is_converted:
            can_change = aspect == "layout" or (content.holds_pixels and not lacks_colour)
        else:
            can_change = content.recipe.dtype is None
        if (aspect in TENSOR_ASPECTS and can_change) or (aspect == "size" and not is_converted):
            continue  # another size is reported with the inventory
        changes_values = aspect in (*TENSOR_ASPECTS, "size", "source_range")
        code = {"layout": "wrong-layout", "fill": "padding-colour"}.get(aspect, "recipe-mismatch")
        versus = "but the given recipe has" if is_converted else "expected"
        message = f"the set was built with {aspect} {built}, {versus} {wanted}"
        hint = "Build it again, or give the recipe that it was built with."
        problems.append((error if changes_values else warning)(code, "", message, hint))
    return problems


def target_problems(inventory: Inventory, target: Target) -> list[Problem]:
    hint = "Build the set --for this target."
    broken = chain(_broken_file_rules(inventory, target), _broken_value_rules(inventory, target))
    problems = [error(code, "", f"{target.about} {rule}", hint) for code, rule in broken]
    try:
        if inventory.recipe:
            problems += rules.value_warnings(target, inventory.recipe)
    except UsageError as cause:
        problems.append(replace(cause.problem, code="target-values"))
    if target.reads_whole_folder:
        problems += _stray_problems(inventory, target)
    count = sum(file.apparent_count for file in inventory.main.files if file.is_listed)
    return problems + rules.count_warnings(target, count) + _list_problems(inventory, target)


def _broken_file_rules(inventory: Inventory, target: Target) -> Iterator[tuple[str, str]]:
    files = [file for file in inventory.main.files if file.is_listed]
    if inventory.main.format not in (target.format, *target.also_reads):
        yield "wrong-format", f"reads {target.format}, not {inventory.main.format}"
    is_zipped = any(file.path.suffix == ".zip" for file in files)
    if is_zipped != bool(target.archive):
        yield "wrong-format", "reads loose files" if is_zipped else "reads only an archive"
    is_npz = any(file.path.suffix.lower() == ".npz" for file in files)
    if is_npz and "npz" not in target.also_reads:
        yield "wrong-format", "does not read NPZ"
    if inventory.others and not target.several:
        yield "wrong-format", "takes only one input"
    if inventory.others and target.several and target.several.archive and not is_npz:
        yield "wrong-format", "reads several inputs from one NPZ file"
    if target.per_file == "all" and len(files) > 1:
        yield "wrong-format", "reads one file that holds every image"
    reads_singly = target.per_file == "image" or FORMATS[target.format].is_picture
    if reads_singly and any(file.count > 1 for file in files):
        yield "wrong-shape", "reads one image from each file"
    if inventory.form.layout and any(file.header and len(file.header.shape) > 4 for file in files):
        yield "wrong-shape", "reads four axes: join batches with np.concatenate, not np.stack"
    numbers = [re.findall(r"\d+", re.sub(r"input_\d+", "", file.name))[-1:] for file in files]
    if "{}" in target.stem and numbers != [[str(n)] for n in range(len(files))]:
        yield "file-names", "reads files numbered from 0, with no gap or leading zero"


def _broken_value_rules(inventory: Inventory, target: Target) -> Iterator[tuple[str, str]]:
    """Checks a set of ours against a target. In other sets, the headers and the audit do."""
    if inventory.manifest is None:
        return
    content = inventory.manifest
    holds_pixels = content.holds_pixels if content.recipe else inventory.form.dtype == "uint8"
    if inventory.form.layout and target.layout not in (None, inventory.form.layout):
        yield "wrong-layout", f"reads {target.layout}"
    if target.dtype not in (None, inventory.form.dtype):
        yield "wrong-dtype", f"reads {target.dtype}"
    if target.normalises == "tool" and not holds_pixels and target != content.tool:
        yield "normalised-twice", "normalises by itself, but the set is normalised already"
    wants_values = content.recipe and content.recipe.dtype != "uint8"
    if target.normalises == "data" and holds_pixels and wants_values:
        yield "no-values", "needs normalised values, but the set holds plain pixels"


def _stray_problems(inventory: Inventory, target: Target) -> list[Problem]:
    data = {file.path for file in inventory.main.files if file.is_listed}
    beside = {path for folder in {path.parent for path in data} for path in folder.glob("[!.]*")}
    message = f"is not part of the data, but {target.about} reads every file in the folder"
    hint = "Remove it, or build the set --for this target, which gives the data its own folder."
    return [
        error("unlisted", os.path.relpath(path, inventory.root), message, hint)
        for path in sorted(beside - data)
    ]


def _list_problems(inventory: Inventory, target: Target) -> list[Problem]:
    path = inventory.list_file
    if not target.lines or (inventory.manifest and path and not path.exists()):
        return []
    if path is None:
        message = f"is missing, and {target.about} needs it"
        hint = "If the list has another name, give that file."
        return [error("missing-list", LIST_NAME, message, hint)]
    try:
        return list_problems(target, read_bytes(path, MAX_LIST_BYTES), path.name)
    except DataError:  # already reported, by the reader of its lines
        return []


# The command that turns a faulty set into a sound one. It never touches the faulty one.


def repair_command(inventory: Inventory, expected: Expected, problems: list[Problem]) -> str:
    """Gives the repair. Where it needs the original data, the user puts that in for SOURCE."""
    content = inventory.manifest
    is_the_list = all(p.code.startswith(_LIST_CODES) for p in problems if p.severity == "error")
    if content and is_the_list and expected.target in (None, content.tool):
        return f"calibprep relist {shell_path(inventory.root)}"
    output = _output(inventory, expected)
    if content is None and inventory.main.is_picture and _holds_one_image(inventory):
        source = shell_path(_pictures_in(inventory))  # the files themselves will do as photos
        words = [*_recipe_flags(inventory, expected, output.tool), *output.flags, "--count all"]
        return " ".join(["calibprep build", source, "-o", output.folder, *words])
    comes_from_photos = content.images[0].source_hash if content else _holds_one_image(inventory)
    if not comes_from_photos:
        own_recipe = [_own_recipe(inventory)] if inventory.recipe else []
        words = [*output.flags, *own_recipe]
        return " ".join(["calibprep convert SOURCE -o", output.folder, *words])
    words = [*_preprocessing_flags(inventory, expected, output.tool, problems), *output.flags]
    words += _choice_flags(inventory, content) if content else ()
    return " ".join(["calibprep build SOURCE -o", output.folder, *words])


class _Output(NamedTuple):
    folder: str
    tool: Target
    flags: list[str]


def _output(inventory: Inventory, expected: Expected) -> _Output:
    """The repaired set is for the tool that the user names, or else in the faulty one's form."""
    content = inventory.manifest
    target = next((name for name, row in TARGETS.items() if row == expected.target), None)
    target = target or (content.target if content else None)
    if target:
        tool, flags = TARGETS[target], [f"--for {target}"]
    else:
        nearest_format = "png" if inventory.main.is_picture else "npy"
        format = inventory.main.format if inventory.main.format in PLAIN else nearest_format
        tool, flags = PLAIN[format], [] if format == "ppm" else [f"--format {format}"]
    batch_size = expected.batch_size or (content.batch_size if content else 1)
    if batch_size > 1 and not (target and tool.per_file == "image"):
        flags.append(f"--batch-size {batch_size}")
    return _Output(shell_path(_free_name(inventory.root)), tool, flags)


def _holds_one_image(inventory: Inventory) -> bool:
    is_table = inventory.form.channels == 1 and not may_be_grey(inventory.form.size)
    return (
        bool(inventory.form.layout)
        and not inventory.others
        and (inventory.main.is_picture or not is_table)
    )


def _own_recipe(inventory: Inventory) -> str:
    return f"--recipe {shell_path(inventory.root / manifest.NAME)}"


def _preprocessing_flags(
    inventory: Inventory, expected: Expected, tool: Target, problems: list[Problem]
) -> list[str]:
    transform = inventory.manifest.transform if inventory.manifest else None
    if transform and _is_damage(problems):
        return [f"--transform {shell_word(transform)}"]
    if transform and "scale" not in expected.fields:
        return ["--transform FILE.py:CORRECTED_FUNCTION"]  # the same one would fail again
    return list(_recipe_flags(inventory, expected, tool))


def blind_rebuild(path: Path) -> str:
    """Gives the repair for a set whose manifest no longer says how it was made."""
    folder = path if path.is_dir() else path.parent
    return f"calibprep build SOURCE -o {shell_path(_free_name(folder))} --preset NAME"


def _is_damage(problems: list[Problem]) -> bool:
    """Whether the files are no longer those that were written."""
    return any(problem.code in ("checksum-mismatch", "missing-file") for problem in problems)


def _recipe_flags(inventory: Inventory, expected: Expected, target: Target) -> Iterator[str]:
    if inventory.manifest and not expected.fields and not expected.target:
        yield _own_recipe(inventory)
        return
    recipe = intended_recipe(inventory, expected)
    if expected.size:
        recipe = replace(recipe, width=expected.size[0], height=expected.size[1])
    yield as_flags(recipe) if all(inventory.form.size) else "--size WxH"
    if recipe.dtype is None and target.normalises == "data":
        yield "--preset NAME" + " --dtype float16" * (inventory.form.dtype == "float16")


def _choice_flags(inventory: Inventory, content: manifest.Manifest) -> Iterator[str]:
    has_black_frames = any(note.code == "black-frame" for note in content.warnings)
    if content.excluded or content.constants:  # which only the manifest holds
        yield f"--like {shell_path(inventory.root)}" + " --no-keep-blank" * has_black_frames
        return
    choice = {"count": len(content.images), "seed": content.seed, **content.choice}
    if has_black_frames:  # they would fail again
        blank = sum(note.code in ("black-frame", "flat-frame") for note in content.warnings)
        choice |= {"keep_blank": None, "count": max(content.batch_size, choice["count"] - blank)}
    yield from as_arguments(choice)


def _pictures_in(inventory: Inventory) -> str:
    """Gives the source of a repair: the folder, its list, or the originals in it."""
    names = files_in(inventory.root)
    counts = Counter(name.rpartition(".")[2] for name in names if suffix_of(name) in IMAGE_SUFFIXES)
    is_partial = not counts or not all(file.is_listed for file in inventory.main.files)
    if inventory.list_file and is_partial and any(file.is_listed for file in inventory.main.files):
        return str(inventory.list_file)
    checked = {suffix_of(file.name) for file in inventory.main.files}
    if {suffix.lower() for suffix in counts} <= checked or any(
        "/" in f.name for f in inventory.main.files
    ):
        return str(inventory.root)
    at_top = Counter(name.rpartition(".")[2] for name in names if "/" not in name)
    suffix = max(
        counts, key=lambda suffix: (at_top[suffix], suffix.lower() != inventory.main.format)
    )
    return os.path.join(inventory.root, f"*.{glob.escape(suffix)}")


def _free_name(root: Path) -> Path:
    base = root if root.name not in ("", "..") else Path("set")
    names = (Path(f"{base}-fixed{number if number > 1 else ''}") for number in count(1))
    return next(name for name in names if not os.path.lexists(name))
