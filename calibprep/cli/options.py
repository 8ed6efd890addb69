"""Options that several commands share, and the groups that --help shows them in."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from functools import partial, wraps
from typing import Annotated, Any

import typer

_Command = Callable[..., int]


def option(panel: str, flags: str, metavar: str | None, help: str) -> Any:
    """Declares an option. A flag has no `metavar`, for which typer would show <bool>."""
    return typer.Option(
        *flags.split(), metavar=metavar or "", help=help, rich_help_panel=panel, show_default=False
    )


def argument(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=help, show_default=False)


_COMMON, RARE = "Common options", "Rarely needed"
common = partial(option, _COMMON)  # these come first, and must fit a screen
rare = partial(option, RARE)  # and these last
output = partial(option, "Output")
_named = partial(option, "The model's preprocessing")
choosing = partial(option, "Which images")
_regions = partial(option, "Boxes and tiles")
_canvas = partial(option, "Resizing (each option overrides the preset or recipe)")
_values = partial(option, "Normalising, as (pixel * scale - mean) / std")
_FILTERS = "bilinear (default), bicubic, lanczos, nearest, or opencv-linear, -cubic or -area."

Text = str | None
Number = int | None
Names = list[str] | None
Switch = bool | None  # None unless it is given, so that --like can tell
Json = Annotated[bool, output("--json", None, "Print the result as JSON, with every finding.")]
Quiet = Annotated[bool, output("--quiet", None, "Show no progress bar and no summary.")]
Strict = Annotated[bool, output("--strict", None, "Exit with 1 on a warning too.")]
Target = Annotated[Text, common("--for", "TARGET", "The tool that reads the set: see `targets`.")]
BatchSize = Annotated[int | None, output("--batch-size", "N", "The samples in one batch.")]
Extra = Annotated[Names, rare("--extra", "NAME=V,V", "A constant for another input. Repeatable.")]
Exclude = Annotated[
    Names,
    choosing(
        "--exclude", "PATTERN|SET", "Leave out these names, or that set's photos. Repeatable."
    ),
]


@dataclass(frozen=True)
class RecipeFlags:
    preset: Annotated[Text, common("--preset", "NAME", "A model family: see `presets`.")] = None
    recipe: Annotated[
        Text, _named("--recipe", "FILE", "A recipe, or a timm, Hugging Face or DeepStream config.")
    ] = None
    size: Annotated[Text, common("--size", "WxH", "Width x height, or a square's side.")] = None
    fit: Annotated[Text, _canvas("--fit", "HOW", "letterbox (default), stretch or crop.")] = None
    anchor: Annotated[Text, rare("--anchor", "WHERE", "center (default) or top-left.")] = None
    fill: Annotated[Text, _canvas("--fill", "V|R,G,B", "The padding's colour (0).")] = None
    pad_value: Annotated[
        Text, rare("--pad-value", "V", "The padding's value after normalising, not a colour.")
    ] = None
    filter: Annotated[Text, _canvas("--filter", "NAME", _FILTERS)] = None
    draft: Annotated[
        bool | None,
        rare("--draft/--no-draft", None, "Decode large JPEGs smaller. Presets turn it off."),
    ] = None
    crop_fraction: Annotated[
        Text, _canvas("--crop-fraction", "F", "Resize to size / F first, and then crop (1).")
    ] = None
    rounding: Annotated[
        Text, rare("--rounding", "RULE", "How sides are rounded: even (default), floor, ...")
    ] = None
    crop_rounding: Annotated[
        Text, rare("--crop-rounding", "RULE", "For a crop's offset: floor (default) or even.")
    ] = None
    source_range: Annotated[
        Text, rare("--source-range", "LOW,HIGH", "Black and white in 16-bit or float images.")
    ] = None
    scale: Annotated[Text, _values("--scale", "S", "1/255 for 0 to 1, or 1 for 0 to 255.")] = None
    mean: Annotated[Text, _values("--mean", "M,M,M", "In the order of --channels (0).")] = None
    std: Annotated[Text, _values("--std", "S,S,S", "In the order of --channels (1).")] = None
    channels: Annotated[Text, _values("--channels", "ORDER", "rgb (default), bgr or gray.")] = None
    layout: Annotated[Text, _values("--layout", "ORDER", "nchw (default) or nhwc.")] = None
    dtype: Annotated[Text, _values("--dtype", "TYPE", "float32 (default), float16, uint8.")] = None
    input: Annotated[Text, rare("--input", "NAME", "The input that takes the image.")] = None


@dataclass(frozen=True)
class PhotoFlags:
    """Which photos of a source are taken, and which parts of them."""

    count: Annotated[Text, common("--count", "N|all", "How many samples to take.")] = None
    seed: Annotated[Number, choosing("--seed", "N", "Another seed takes other images.")] = None
    select: Annotated[Text, choosing("--select", "HOW", "random (default), first, balanced.")] = (
        None
    )
    split: Annotated[Text, choosing("--split", "NAME", "A data set's part, such as val.")] = None
    categories: Annotated[Names, choosing("--category", "NAME", "Only this class. Repeatable.")] = (
        None
    )
    images: Annotated[Text, choosing("--images", "DIR", "A data set's image folder.")] = None
    boxes: Annotated[Text, _regions("--boxes", "tight|aspect", "One sample for each box.")] = None
    box_margin: Annotated[Text, _regions("--box-margin", "F", "Grow boxes by this factor.")] = None
    tiles: Annotated[Text, _regions("--tiles", "WxH", "One sample per tile of this size.")] = None
    min_box: Annotated[Number, rare("--min-box", "N", "A box's least side (16).")] = None
    tile_overlap: Annotated[Text, rare("--tile-overlap", "F", "The tiles' overlap (0.2).")] = None
    licenses: Annotated[Names, rare("--license", "ID", "Only this COCO licence. Repeatable.")] = (
        None
    )
    keep_duplicates: Annotated[Switch, rare("--keep-duplicates", None, "Keep equal files.")] = None
    keep_blank: Annotated[
        Switch, rare("--keep-blank/--no-keep-blank", None, "Keep black or flat frames.")
    ] = None
    max_pixels: Annotated[Number, rare("--max-pixels", "N", "Skip images of over N pixels.")] = None
    min_side: Annotated[Number, rare("--min-side", "N", "Skip images with a side under N.")] = None


@dataclass(frozen=True)
class SampleFlags(PhotoFlags, RecipeFlags):
    """Which samples are taken, and how they are made."""

    transform: Annotated[
        Text, _named("--transform", "FILE.py:FUNCTION", "Your own code, in place of a recipe.")
    ] = None
    extra: Extra = None


@dataclass(frozen=True)
class DataFlags(SampleFlags):
    labels: Annotated[Text, common("--labels", "SOURCE", "The labels of a set's photos.")] = None


@dataclass(frozen=True)
class CompareDataFlags(DataFlags):
    """Only `compare` excludes photos. In `quantize` and `calibrate`, --exclude names nodes."""

    exclude: Exclude = None


@dataclass(frozen=True)
class RecipeOptions(RecipeFlags):
    model: Annotated[
        Text, common("--model", "MODEL", "An ONNX or TFLite file, for the size, layout and batch.")
    ] = None


def _place_in_help(parameter: inspect.Parameter) -> int:
    panel = parameter.annotation.__metadata__[0].rich_help_panel
    return {_COMMON: 0, RARE: 2}.get(panel, 1)


def with_groups(command: _Command) -> _Command:
    """Let a parameter whose type is a dataclass stand for the options that are its fields."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: p.annotation for name, p in own.items() if is_dataclass(p.annotation)
    }
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}
    flat = [p for name in own for p in members.get(name, {name: own[name]}).values()]
    flat.sort(key=_place_in_help)

    @wraps(command)
    def gathering(**given: Any) -> int:
        gathered = {
            name: group(**{member: given.pop(member) for member in members[name]})
            for name, group in groups.items()
        }
        return command(**given, **gathered)

    keywords = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in flat]
    vars(gathering)["__signature__"] = inspect.Signature(keywords)
    gathering.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return gathering
