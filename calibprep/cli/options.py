"""Options that several commands share."""

from argparse import BooleanOptionalAction

from calibprep.cli.parsing import WHOLE, Groups, Option

NAMED_RECIPE = [
    Option("--preset", "NAME", "A model family's: see `calibprep presets`."),
    Option("--recipe", "FILE", "Our JSON, or a timm, Hugging Face or nvinfer config."),
]
_MODEL = [
    Option("--model", "MODEL.onnx", "Take size, layout, dtype and batch size from its input."),
    Option("--input", "NAME", "The image's input, if the model has several."),
]
SIZE = Option("--size", "WxH", "Width x height, or one number for a square.")
CANVAS = [
    SIZE,
    Option("--fit", "HOW", "letterbox (default), stretch or crop: as at inference."),
    Option("--anchor", "WHERE", "center (default) or top-left."),
    Option("--fill", "V|R,G,B", "The padding's colour. Default 0."),
    Option("--filter", "NAME", "bilinear (default), bicubic, lanczos, nearest or opencv-linear."),
    Option(
        "--draft",
        None,
        "Decode large JPEGs at a reduced scale. On, except in presets.",
        {"action": BooleanOptionalAction},
    ),
    Option("--crop-fraction", "F", "Resize to size / F first, then crop. Default 1."),
    Option("--rounding", "RULE", "Of the resized sides: even (default), floor, half-up, ceil, ..."),
    Option("--crop-rounding", "RULE", "Of a centred crop's offset: floor (default) or even."),
    Option("--source-range", "LOW,HIGH", "What means 0 and 255 in 16-bit and float images."),
]
VALUES = [
    Option("--scale", "S", "Such as 1/255, or 1 for 0..255. Never guessed."),
    Option("--mean", "M[,M,M]", "In the order of --channels. Default 0."),
    Option("--std", "S[,S,S]", "In the order of --channels. Default 1."),
    Option("--channels", "ORDER", "rgb (default), bgr or gray."),
    Option("--layout", "ORDER", "nchw (default) or nhwc."),
    Option("--dtype", "TYPE", "float32 (default with --scale), float16 or uint8."),
]
RECIPE: Groups = {
    "The model's preprocessing": NAMED_RECIPE + _MODEL,
    "Canvas (each overrides the preset or recipe)": CANVAS,
    "Values, (pixel * scale - mean) / std": VALUES,
}
CONSUMER: Groups = {
    "The tool that reads the set": [
        Option("--for", "TARGET", "See `calibprep targets`.", {"dest": "target"}),
        Option("--batch-size", "N", "Images in a batch.", WHOLE),
    ]
}
JSON = Option("--json", None, "Print the result as JSON, with every finding.")
QUIET = Option("--quiet", None, "No progress bar and no summary.")
PRINTING: Groups = {"Printing": [JSON, QUIET]}


def output(metavar: str, help: str) -> Option:
    return Option("-o --output", metavar, help, {"required": True})
