"""The page of `compare`: what it shows and draws. `comparison.html` lays that out."""

import colorsys
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

import numpy as np
from jinja2 import Environment, PackageLoader
from PIL import Image

from calibprep.evaluation.answers.answer import Answers, Drawing, Outline
from calibprep.evaluation.class_order import ClassNames
from calibprep.evaluation.judge import Difference, Judge, Judgement
from calibprep.evaluation.overlap import iou
from calibprep.evaluation.verdict import MEANINGS, VERDICT_CODES, WorstSample
from calibprep.pages.page import data_url, shortened
from calibprep.problems import StrPath, grouped
from calibprep.problems.wording import counted, percent
from calibprep.system.arrays import Array
from calibprep.system.files import write_whole

_TONES = {"sound": "good", "doubtful": "warning", "broken": "error", "cannot tell": "unknown"}
_SIDE = 520  # of a drawing, at most
_MOST_CAPTIONS = 12
_LETTER_WIDTH, _LINE_HEIGHT = 8, 13
_MOST_CHARACTERS = 1000
_MASK_OPACITY = 140
_DIFFERENCE_COLOUR = (255, 154, 31)


class _Line(NamedTuple):
    points: Sequence[Sequence[float]]
    caption: str
    baseline: tuple[float, float] | None  # where the caption starts, if there is room for it
    is_alone: bool  # the other model has nothing like it


class _Panel(NamedTuple):
    """One model's answers for one sample, in the drawing's own pixels."""

    caption: str = ""
    layers: Sequence[Image.Image] = ()
    lines: Sequence[_Line] = ()
    dots: Sequence[Sequence[float]] = ()


class _Sample(NamedTuple):
    worst: WorstSample
    size: tuple[int, int]  # of its drawings
    photo: Image.Image | None
    panels: dict[str, _Panel]
    is_drawn: bool  # or else its answers are only words


def write_comparison(
    path: StrPath, judgement: Judgement, judge: Judge, models: tuple[str, str]
) -> None:
    """`models` names the float model and the INT8 one."""
    templates = Environment(
        loader=PackageLoader("calibprep.pages", "."), autoescape=True, finalize=_shown
    )
    templates.filters |= {"data_url": data_url, "counted": counted, "percent": percent}
    result, differences = judgement.findings, judgement.differences
    kinds = list(differences[0].reference.values()) if differences else []
    with np.errstate(all="ignore"):
        samples = [
            _sample(worst, difference, judge, judgement.class_names)
            for worst, difference in zip(result.worst, differences, strict=True)
        ]
    page = templates.get_template("comparison.html").render(
        result=result,
        models=[Path(name).name or name for name in models],
        tone=_TONES[result.verdict],
        meaning=MEANINGS[result.verdict],
        findings=grouped(each for each in result.problems if each.code not in VERDICT_CODES),
        advice=[each.hint for each in result.problems if each.code in VERDICT_CODES],
        samples=samples,
        legends=dict.fromkeys(kind.legend for kind in kinds),
        agreement_means=kinds[0].agreement_means
        if len(kinds) == 1
        else "of the worst kind of answer",
    )
    write_whole(path, page.lstrip().encode())


def _shown(value: Any) -> Any:
    if isinstance(value, float | np.floating):
        return round(float(value), 1)
    return shortened(value, _MOST_CHARACTERS)


def _sample(worst: WorstSample, difference: Difference, judge: Judge, names: ClassNames) -> _Sample:
    def drawings_of(ours: Answers, theirs: Answers, is_float: bool) -> list[Drawing]:
        return [answer.drawing(theirs[key], names, is_float) for key, answer in ours.items()]

    origin, _, reference, candidate = difference
    drawings = {
        "Float": drawings_of(reference, candidate, True),
        "INT8": drawings_of(candidate, reference, False),
    }
    width, height = judge.interpretation.size or _extent(drawings["Float"] + drawings["INT8"])
    zoom = _SIDE / max(width, height)
    size = max(1, round(width * zoom)), max(1, round(height * zoom))
    pixels = judge.batches.picture(origin)
    photo = None if pixels is None else _small(pixels)
    panels = {model: _panel(each, photo, zoom, size[0]) for model, each in drawings.items()}
    maps = [each.difference for each in drawings["Float"] if _has(each.difference)]
    if maps:
        dimmed = [photo.convert("L").point(lambda level: level // 2)] if photo else []
        panels["Where they differ"] = _Panel(layers=[*dimmed, *map(_marked, maps)])
    is_drawn = any(answer.legend for answer in reference.values())
    return _Sample(worst, size, photo, panels, is_drawn)


def _has(values: Array | None) -> TypeGuard[Array]:
    return values is not None and values.size > 0


def _extent(drawings: list[Drawing]) -> tuple[float, float]:
    """The width and height that hold the answers of a model that takes no picture."""
    places = [np.ones((1, 2))]
    for each in drawings:
        places += [np.reshape(each.dots, (-1, 2)), *(line.points for line in each.outlines)]
        maps = (one for one in (each.regions, each.picture) if one is not None)
        places += [np.array([one.shape[1::-1]]) for one in maps]
    width, height = _finite(np.concatenate(places)).max(axis=0)
    return width, height


def _finite(values: Any) -> Array:
    """A broken model gives anything."""
    clipped: Array = np.nan_to_num(np.asarray(values, np.float64)).clip(-1e5, 1e5)
    return clipped


def _panel(drawings: list[Drawing], photo: Image.Image | None, zoom: float, width: int) -> _Panel:
    pictures = [_small(255 * each.picture) for each in drawings if _has(each.picture)]
    regions = (each.regions for each in drawings if _has(each.regions))
    return _Panel(
        ", ".join(each.caption for each in drawings if each.caption),
        [*(pictures[:1] or filter(None, [photo])), *map(_coloured, regions)],
        _lines([line for each in drawings for line in each.outlines], zoom, width),
        (zoom * _finite([dot for each in drawings for dot in each.dots])).tolist(),
    )


def _lines(outlines: list[Outline], zoom: float, width: int) -> list[_Line]:
    """Those that only this model has get their captions first, and are drawn on top."""
    lines, taken = [], np.zeros((0, 4))
    for points, caption, is_alone in sorted(outlines, key=lambda outline: not outline.is_alone):
        points = zoom * _finite(points)
        area = _caption_area(points.min(axis=0), caption, width)
        has_room = caption and len(taken) < _MOST_CAPTIONS and not iou(area, taken).any()
        if has_room:
            taken = np.vstack([taken, area])
        baseline = (area[0], area[3]) if has_room else None
        lines.append(_Line(points.tolist(), caption, baseline, is_alone))
    return lines[::-1]


def _caption_area(corner: Array, caption: str, most_right: int) -> Array:
    """Above a box's top left corner, or as near as the drawing allows."""
    width = _LETTER_WIDTH * len(caption)
    left = max(0, min(corner[0], most_right - width))
    bottom = max(corner[1] - _LINE_HEIGHT / 3, _LINE_HEIGHT)
    return np.array([left, bottom - _LINE_HEIGHT, left + width, bottom])


def _small(pixels: Array) -> Image.Image:
    picture = Image.fromarray(_finite(pixels).clip(0, 255).round().astype(np.uint8))
    picture.thumbnail((_SIDE, _SIDE))
    return picture


def _marked(difference: Array) -> Image.Image:
    colours = np.broadcast_to(_DIFFERENCE_COLOUR, (*difference.shape, 3))
    return _small(np.dstack([colours, 255.0 * difference]))


def _coloured(classes: Array) -> Image.Image:
    """Each class has the same colour in every drawing, and the background has none."""
    step = math.ceil(max(classes.shape) / _SIDE)
    classes = classes[::step, ::step]
    present, places = np.unique(classes, return_inverse=True)
    hues = (present * 0.618 + 0.27) % 1  # the golden ratio keeps neighbours apart
    colours = 255 * np.array([colorsys.hsv_to_rgb(hue, 0.9, 1) for hue in hues])
    palette = np.column_stack([colours, (present != 0) * _MASK_OPACITY]).astype(np.uint8)
    return Image.fromarray(palette[places.reshape(classes.shape)])
