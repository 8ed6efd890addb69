"""Options that several commands share, and help that shows them in groups."""

import inspect
from collections.abc import Callable
from typing import Any

import typer
from typer.core import TyperCommand

Command = Callable[..., None]
Options = dict[str, tuple[Any, Any]]  # by parameter: its type, and typer's description


def option(group: str, flags: str, help: str, metavar: str | None = None) -> Any:
    return typer.Option(
        None, *flags.split(), help=help, metavar=metavar, rich_help_panel=group, show_default=False
    )


def output_option(metavar: str, help: str) -> Any:
    return typer.Option(..., "-o", "--output", help=help, metavar=metavar, rich_help_panel="Output")


def argument(metavar: str) -> Any:
    return typer.Argument(metavar=metavar, show_default=False)


def group(title: str, *rows: tuple[str, Any, str | None, str]) -> Options:
    """Rows are flags, type, metavar and help. An option that is not given is None."""
    return {
        flags.split("/")[0][2:].replace("-", "_"): (
            kind | None,
            option(title, flags, help, metavar),
        )
        for flags, kind, metavar, help in rows
    }


NAMED_RECIPE = group(
    "The model's preprocessing",
    ("--preset", str, "NAME", "A model family's: see `calibprep presets`."),
    ("--recipe", str, "FILE", "Our JSON, or a timm, Hugging Face or nvinfer config."),
)
MODEL = group(
    "The model's preprocessing",
    ("--model", str, "MODEL.onnx", "Take size, layout, dtype and batch size from its input."),
    ("--input", str, "NAME", "The image's input, if the model has several."),
)
FIELDS = group(
    "Canvas (each overrides the preset or recipe)",
    ("--size", str, "WxH", "Width x height, or one number for a square."),
    ("--fit", str, "HOW", "letterbox (default), stretch or crop: as at inference."),
    ("--anchor", str, "WHERE", "center (default) or top-left."),
    ("--fill", str, "V|R,G,B", "The padding's colour. Default 0."),
    ("--filter", str, "NAME", "bilinear (default), bicubic, lanczos, nearest, opencv-linear."),
    ("--draft/--no-draft", bool, None, "Decode large JPEGs at a reduced scale. Presets do not."),
    ("--crop-fraction", str, "F", "Resize to size / F first, then crop. Default 1."),
    ("--rounding", str, "RULE", "Of the resized sides: even (default), floor, half-up, ..."),
    ("--crop-rounding", str, "RULE", "Of a centred crop's offset: floor (default) or even."),
    (
        "--source-range",
        str,
        "LOW,HIGH",
        "The samples of 16-bit or float images that mean 0 and 255.",
    ),
) | group(
    "Values: (pixel * scale - mean) / std",
    ("--scale", str, "S", "Such as 1/255, or 1 for 0..255. Never guessed."),
    ("--mean", str, "M[,M,M]", "In the order of --channels. Default 0."),
    ("--std", str, "S[,S,S]", "In the order of --channels. Default 1."),
    ("--channels", str, "ORDER", "rgb (default), bgr or gray."),
    ("--layout", str, "ORDER", "nchw (default) or nhwc."),
    ("--dtype", str, "TYPE", "float32 (default with --scale), float16 or uint8."),
)
RECIPE = NAMED_RECIPE | MODEL | FIELDS
CONSUMER = group(
    "The tool that reads the set",
    ("--for", str, "TARGET", "See `calibprep targets`."),
    ("--batch-size", int, "N", "Images in a batch."),
)
PRINTING = group(
    "Printing",
    ("--json", bool, None, "Print the result as JSON, with every finding."),
    ("--quiet", bool, None, "No progress bar and no summary."),
)


def taking(*groups: Options) -> Callable[[Command], Command]:
    """Give a command these options, which it receives as keyword arguments."""

    def extend(command: Command) -> Command:
        own = [p for p in inspect.signature(command).parameters.values() if p.kind != p.VAR_KEYWORD]
        shared = [
            inspect.Parameter(
                _identifier(name), inspect.Parameter.KEYWORD_ONLY, default=info, annotation=kind
            )
            for options in groups
            for name, (kind, info) in options.items()
        ]
        vars(command)["__signature__"] = inspect.Signature([*own, *shared])
        return command

    return extend


def given(options: Options, received: dict[str, Any]) -> dict[str, Any]:
    return {name: received[name] for name in options if received.get(name) is not None}


def _identifier(name: str) -> str:
    return "target" if name == "for" else name


class GroupedHelp(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.params:
            title = getattr(parameter, "rich_help_panel", None)
            if isinstance(title, str) and (record := parameter.get_help_record(ctx)):
                groups.setdefault(title, []).append(record)
        for title, records in groups.items():
            with formatter.section(title):
                formatter.write_dl(records)
