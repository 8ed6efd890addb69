"""The page of `compare`: what it shows and draws. `comparison.html` lays that out."""

import base64
import colorsys
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader
from markupsafe import Markup
from PIL import Image

from calibprep.evaluation.agreement import matched
from calibprep.evaluation.answers import Answer, Boxes, ClassNames, Label, Mask, Points
from calibprep.evaluation.boxes import best_first, iou
from calibprep.evaluation.judge import Example, Findings
from calibprep.evaluation.verdict import MEANINGS
from calibprep.problems import StrPath, grouped
from calibprep.problems.wording import counted, percent, visible
from calibprep.report.pictures import encoded
from calibprep.system.arrays import Array
from calibprep.system.files import write_whole

_TONES = {"sound": "good", "doubtful": "warning", "broken": "error", "cannot tell": "unknown"}
_SIDE = 520  # of a drawing, at most
_MOST_BOXES, _MOST_POINTS = 100, 500  # in one drawing
_MOST_CAPTIONS = 12
_LETTER_WIDTH, _LINE_HEIGHT = 8, 13
_MOST_CHARACTERS = 1000
_MASK_OPACITY = 140


class _Box(NamedTuple):
    corners: Sequence[float]
    caption: str
    baseline: tuple[float, float] | None  # where the caption starts, if there is room for it
    is_alone: bool  # the other model has no such box


class _Frame(NamedTuple):
    width: int
    height: int
    zoom: float  # from the input's pixels


class _Drawing(NamedTuple):
    """One model's answer for one sample, in the drawing's own pixels."""

    caption: str = ""
    boxes: Sequence[_Box] = ()
    mask: Image.Image | None = None
    points: Sequence[Sequence[float]] = ()  # x and y, then the other model's x and y


class _Sample(NamedTuple):
    example: Example
    frame: _Frame
    picture: Image.Image | None
    drawings: dict[str, _Drawing]


def write_comparison(
    path: StrPath,
    result: Findings,
    examples: Sequence[Example],
    class_names: ClassNames,
    models: tuple[str, str],
) -> None:
    """`models` names the float model and the INT8 one."""
    templates = Environment(
        loader=PackageLoader("calibprep.report", "."), autoescape=True, finalize=_shown
    )
    templates.filters |= {"data_url": _data_url, "counted": counted, "percent": percent}
    page = templates.get_template("comparison.html").render(
        result=result,
        models=[Path(name).name or name for name in models],
        tone=_TONES[result.verdict],
        meaning=MEANINGS[result.verdict],
        findings=grouped(result.problems),
        samples=[_sample(example, class_names) for example in examples],
        kind=type(examples[0].reference).__name__.lower() if examples else None,
    )
    write_whole(path, page.lstrip().encode())


def _shown(value: Any) -> Any:
    if isinstance(value, float):
        return round(float(value), 1)
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    return visible(value[:_MOST_CHARACTERS]) + ("…" if len(value) > _MOST_CHARACTERS else "")


def _data_url(picture: Image.Image) -> Markup:
    format = "PNG" if picture.mode == "RGBA" else "JPEG"
    data = base64.b64encode(encoded(picture, format)).decode()
    return Markup("data:image/{};base64,{}").format(format.lower(), data)


def _sample(example: Example, names: ClassNames) -> _Sample:
    reference, candidate = example.reference, example.candidate
    picture = None if example.picture is None else Image.fromarray(example.picture)
    width, height = picture.size if picture else np.maximum(_extent(reference), _extent(candidate))
    zoom = _SIDE / max(width, height)
    frame = _Frame(max(1, round(width * zoom)), max(1, round(height * zoom)), zoom)
    if picture:
        picture.thumbnail((frame.width, frame.height))
    drawings = {
        "Float": _drawing(reference, candidate, frame, names),
        "INT8": _drawing(candidate, reference, frame, names),
    }
    return _Sample(example, frame, picture, drawings)


def _extent(answer: Answer) -> tuple[float, float]:
    """The width and height that hold an answer, where there is no picture to draw it on."""
    if isinstance(answer, Mask):
        return max(1, answer.classes.shape[1]), max(1, answer.classes.shape[0])
    corners = np.zeros((0, 2))
    if isinstance(answer, Boxes):
        corners = answer.rows[:, 2:4]
    elif isinstance(answer, Points):
        corners = answer.points
    width, height = 1.05 * _finite(corners).max(axis=0, initial=1)
    return width, height


def _finite(values: Array) -> Array:
    """A broken model gives anything."""
    clipped: Array = np.nan_to_num(values.astype(np.float64)).clip(-1e5, 1e5)
    return clipped


def _drawing(answer: Answer, other: Any, frame: _Frame, names: ClassNames) -> _Drawing:
    if isinstance(answer, Label):
        is_scored = answer.confidence is not None and np.isfinite(answer.confidence)
        confidence = f" ({answer.confidence:.0%})" if is_scored else ""
        return _Drawing((names.of(answer.value) or "no text") + confidence)
    if isinstance(answer, Boxes):
        boxes = _boxes(_finite(answer.rows), _finite(other.rows), frame, names)
        return _Drawing(counted(len(answer.rows), "object"), boxes=boxes)
    if isinstance(answer, Mask):
        return _Drawing(mask=_coloured(answer.classes) if answer.classes.size else None)
    if isinstance(answer, Points):
        others = other.points if other.points.shape == answer.points.shape else answer.points
        points = frame.zoom * _finite(np.hstack([answer.points, others]))
        return _Drawing(points=points[:_MOST_POINTS].tolist())
    return _Drawing()


def _boxes(rows: Array, others: Array, frame: _Frame, names: ClassNames) -> list[_Box]:
    """Those that only this model has get their captions first, and are drawn on top."""
    rows = best_first(rows, _MOST_BOXES)
    is_alone = np.ones(len(rows), bool)
    is_alone[matched(rows, others)[0]] = False
    boxes, taken = [], np.zeros((0, 4))
    for at in np.argsort(~is_alone, kind="stable"):
        corners = frame.zoom * rows[at, :4]
        caption = f"{names.of(int(rows[at, 5]))} {rows[at, 4]:.2f}"
        area = _caption_area(corners, caption, frame.width)
        has_room = len(taken) < _MOST_CAPTIONS and not iou(area, taken).any()
        if has_room:
            taken = np.vstack([taken, area])
        baseline = (area[0], area[3]) if has_room else None
        boxes.append(_Box(corners.tolist(), caption, baseline, bool(is_alone[at])))
    return boxes[::-1]


def _caption_area(corners: Array, caption: str, most_right: int) -> Array:
    """Above the box's top left corner, or as near as the drawing allows."""
    width = _LETTER_WIDTH * len(caption)
    left = max(0, min(corners[0], most_right - width))
    bottom = max(corners[1] - _LINE_HEIGHT / 3, _LINE_HEIGHT)
    return np.array([left, bottom - _LINE_HEIGHT, left + width, bottom])


def _coloured(classes: Array) -> Image.Image:
    """Each class has the same colour in every drawing, and the background has none."""
    step = math.ceil(max(classes.shape) / _SIDE)
    classes = classes[::step, ::step]
    present, places = np.unique(classes, return_inverse=True)
    hues = (present * 0.618 + 0.27) % 1  # the golden ratio keeps neighbours apart
    colours = 255 * np.array([colorsys.hsv_to_rgb(hue, 0.9, 1) for hue in hues])
    palette = np.column_stack([colours, (present != 0) * _MASK_OPACITY]).astype(np.uint8)
    return Image.fromarray(palette[places.reshape(classes.shape)])
