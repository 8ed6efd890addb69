"""Measures each image's values, and judges them against the recipe or else against each other."""

import math
from collections import Counter
from collections.abc import Iterator
from statistics import median_low
from typing import NamedTuple

import numpy as np

from calibprep.problems import Problem, error, warning
from calibprep.problems.wording import spell
from calibprep.recipes.presets import IMAGENET
from calibprep.recipes.values import BLACK_AND_WHITE, Values, channels_last, in_channel_order
from calibprep.sampling.frames import BLACK_HINT, BLACK_LEVEL, FLAT_HINT, Place, extremes, sampled
from calibprep.system.arrays import Array

_FEW = 24  # so few values can be evenly spaced by chance
_SMOOTHER = 0.6  # the share of its roughness that an image keeps once it is unscrambled
_NARROW = 0.6  # a step or a range under this share of the recipe's belongs to another scale
_OVERSHOOT = 100  # pixel levels, which a bicubic filter stays under
_ABSURD = 1e6
_SPOILING = ("not-finite", "range-outlier", "out-of-range")  # one such value outweighs the rest
_SCALE_HINT = "One such image can ruin every range. Make it again with the model's preprocessing."


class ImageFigures(NamedTuple):
    place: Place
    low: Array  # for each channel
    high: Array
    # The gap between neighbouring values, which shows the scale even in a dark photo.
    # 0 if they are continuous, as after resizing in floats; None if there are too few to tell.
    step: float | None
    background: Array | None  # the usual colour of an image with few values, such as a page
    is_flat: bool  # apart from bars of padding
    padding: Array | None
    is_scrambled: bool  # smooth only when read in the other layout
    is_noise: bool

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite([self.low, self.high]).all())

    @property
    def span(self) -> float:
        return float((self.high - self.low).max())

    @property
    def range_in_words(self) -> str:
        return f"{self.low.min():.4g} to {self.high.max():.4g}"


def measure(place: Place, tensor: Array, layout: str) -> ImageFigures:
    image = channels_last(tensor, layout)
    with np.errstate(all="ignore"):
        low, high = (ends.astype(np.float64) for ends in extremes(image))
        green = sampled(image[..., image.shape[2] // 2], min(96, *image.shape[:2]))
        levels = np.unique(green).astype(np.float64)
        other = _in_other_layout(tensor, layout) if image.shape[2] == 3 else image
        roughness, other_roughness = _roughness(image, rows=16), _roughness(other, rows=16)
        return ImageFigures(
            place,
            low,
            high,
            step=_step(levels, green.size),
            background=np.median(sampled(image), axis=(0, 1)) if len(levels) < _FEW else None,
            is_flat=len(levels) <= 2 and _is_bars(image),
            padding=_padding(image),
            is_scrambled=other_roughness < _SMOOTHER * roughness and _is_scrambled(image, other),
            is_noise=min(roughness, other_roughness) > float(green.std(dtype=np.float64)) > 0,
        )


def _step(levels: Array, samples: int) -> float | None:
    if len(levels) > 257:  # 8 bits, and padding that was added after normalising
        return 0
    if not 8 <= len(levels) <= samples / 2:
        return None
    gaps = np.sort(np.diff(levels))
    step = gaps[len(gaps) // 4]
    # Sparse images that were resized in floats have few values too, but not evenly spaced ones.
    multiples = gaps[gaps < 8.5 * step] / step
    if (np.abs(multiples - np.rint(multiples)) < 0.3).mean() < 0.85:
        return 0
    return float(gaps[np.abs(gaps / step - 1) < 0.3].mean())


def _in_other_layout(tensor: Array, layout: str) -> Array:
    """Reads the same bytes as if they had the other layout, and gives them as H x W x 3."""
    height, width = channels_last(tensor, layout).shape[:2]
    if layout == "nchw":
        return tensor.reshape(height, width, 3)
    return channels_last(tensor.reshape(3, height, width), "nchw")


def _roughness(image: Array, rows: int) -> float:
    """The mean difference between a pixel and the one below it, in about that many rows."""
    if len(image) < 8:
        return math.nan
    stride = max(1, len(image) // rows)
    upper, lower = image[:-1:stride], image[1::stride]
    return float(np.abs(upper.astype(np.float64) - lower).mean())


def _is_scrambled(image: Array, other: Array) -> bool:
    """Confirms a scramble, as a page of text can be smoother in the other layout too.

    A scramble leaves a pixel's channels no more alike than two pixels are.
    """
    if not _roughness(other, len(other)) < 0.8 * _roughness(image, len(image)):
        return False
    within_pixels = min(_unlikeness(image[..., first], image[..., first + 1]) for first in (0, 1))
    between_pixels = _unlikeness(image[:, :-1, 2], image[:, 1:, 0])
    return within_pixels > 0.3 * between_pixels + 1e-6


def _unlikeness(one: Array, other: Array) -> float:
    """Gives 0 if one plane is a linear function of the other, and 1 if they are unrelated."""
    x, y = (plane.ravel() - plane.mean(dtype=np.float64) for plane in (one, other))
    x, y = x.astype(np.float64), y.astype(np.float64)
    return float(1 - abs(x @ y) / (np.sqrt((x @ x) * (y @ y)) or 1))


def _is_bars(image: Array) -> bool:
    for lines in (image, image.transpose(1, 0, 2)):
        if (lines == lines[:, :1]).all():
            return int((lines[1:, 0] != lines[:-1, 0]).any(axis=1).sum()) <= 2
    return False


def _padding(image: Array) -> Array | None:
    """The colour of a bar at the bottom or on the right, where every letterbox has one."""
    corner = image[-1, -1]
    has_bar = (image[-2:] == corner).all() or (image[:, -2:] == corner).all()
    return corner.astype(np.float64) if has_bar else None


def judge(
    measures: list[ImageFigures], values: Values | None, fill: tuple[int, int, int] | None
) -> list[Problem]:
    """Finds the faults in images' values. `values` and `fill` are the right ones, if known."""
    finite = [m for m in measures if m.is_finite]
    hint = "Make it again, or remove it."
    found = "holds NaN or infinity: it has values from "
    spoilt = [m for m in measures if not m.is_finite]
    problems = [_error("not-finite", m, found + m.range_in_words, hint) for m in spoilt]
    if not finite:
        return problems
    with np.errstate(all="ignore"):
        off_scale = _against_recipe(finite, values) if values else _against_each_other(finite)
        at_fault = {(problem.file, problem.index) for problem in off_scale}
        sound = [m for m in finite if m.place not in at_fault]
        problems += off_scale + _blank_frames(sound, values)
        return problems + (_wrong_padding(sound, values, fill) if values and fill else [])


def judge_structure(
    measures: list[ImageFigures], layout: str, judged: list[Problem]
) -> list[Problem]:
    """Finds scrambled images and noise. `judged` holds the known faults of their values."""
    wild = {(problem.file, problem.index) for problem in judged if problem.code in _SPOILING}
    measures = [m for m in measures if m.place not in wild]
    if sum(m.is_scrambled for m in measures) > len(measures) / 2:
        other = "NHWC" if layout == "nchw" else "NCHW"
        message = f"the images are taken as {layout.upper()}, but their bytes are in {other} order"
        return [error("wrong-layout", "", message, "Transpose them: a reshape scrambles them.")]
    if sum(m.is_noise for m in measures) > len(measures) / 2:
        hint = "Calibrate on real photos. For raw files, check the size and the dtype."
        return [warning("noise", "", "most images look like random noise", hint)]
    message = "looks scrambled, as by a reshape from the other layout"
    hint = "Look at it with `calibprep report`."
    return [_warning("wrong-layout", m, message, hint) for m in measures if m.is_scrambled]


def _against_recipe(measures: list[ImageFigures], values: Values) -> list[Problem]:
    level = float(values.scale or 1) / values.std[len(values.std) // 2]
    allowed = "{:.4g} to {:.4g}".format(*values.limits)
    has_steps = _typical_step(measures) is not None
    low = np.min([m.low for m in measures], axis=0)
    high = np.max([m.high for m in measures], axis=0)
    # Dark photos are narrow too, but they start from black.
    darkest, brightest = values.levels(low), values.levels(high)
    lacks_black = len(measures) >= 4 and darkest.min() > 30
    is_set_narrow = lacks_black and (brightest - darkest).max() < 130 and darkest.min() > 60
    is_set_mistaken = lacks_black and _is_range_of_a_mistake(low, high, values)
    problems, doubtful = [], []
    for m in measures:
        ends = values.levels(np.array([m.low, m.high]))
        excess = max(-ends.min(), ends.max() - 255)
        found = f"has values from {m.range_in_words}"
        # In an 8-bit photo, neighbouring values lie one pixel level apart.
        step_is_too_small = m.step is not None and m.step < _NARROW * level
        is_continuous = m.step == 0  # as after resizing in floats, which hides the scale
        shows_a_smaller_scale = step_is_too_small and has_steps and not is_continuous
        spans_one_level = step_is_too_small and m.span < 1.5 * level
        shares_the_mistake = is_set_mistaken and (is_continuous or shows_a_smaller_scale)
        proves_a_mistake = shows_a_smaller_scale and _has_another_scale(m, values, level)
        if 1 < excess < _OVERSHOOT and m.span >= 16 * level and _may_overshoot(m, values, level):
            hint = "Resizing in floats overshoots. That is fine if inference does the same."
            message = f"{found}, a little past the recipe's {allowed}"
            problems.append(_warning("overshoot", m, message, hint))
        elif excess > 1:
            message = f"{found}, {_excess(m, values, ends)}{_likely_cause(m, values)}"
            problems.append(_error("out-of-range", m, message, _SCALE_HINT))
        elif spans_one_level or shares_the_mistake or proves_a_mistake:
            message = f"{found}, a small part of the recipe's {allowed}{_likely_cause(m, values)}"
            problems.append(_error("narrow-range", m, message, _SCALE_HINT))
        elif (is_set_narrow and is_continuous) or (
            shows_a_smaller_scale and not _has_over_8_bits(m)
        ):
            doubtful.append(m)
    return problems + _narrow_warning(doubtful, values, allowed)


def _has_over_8_bits(m: ImageFigures) -> bool:
    """Whether it spans more steps than a photo has, which only resizing in floats brings about."""
    return m.step is not None and m.span > 270 * m.step


def _may_overshoot(m: ImageFigures, values: Values, level: float) -> bool:
    if m.background is None:
        return _has_over_8_bits(m) and (m.step or 0) < _NARROW * level
    # It has too few values to show a step, but only edges overshoot.
    return bool((np.abs(values.levels(m.background) - 127.5) < 128.5).all())


def _has_another_scale(m: ImageFigures, values: Values, level: float) -> bool:
    """Whether fine steps prove a mistake. Halving an image in floats gives quarter levels."""
    assert m.step
    parts = level / m.step
    is_whole_fraction = round(parts) >= 4 and abs(parts - round(parts)) < 0.01 * parts
    if is_whole_fraction:
        return bool(_likely_cause(m, values, step_error=0.02))
    return m.background is None and not _has_over_8_bits(m)


def _narrow_warning(measures: list[ImageFigures], values: Values, allowed: str) -> list[Problem]:
    if not measures:
        return []
    first = measures[0]
    others = f", as do {len(measures) - 1:,} more" if len(measures) > 1 else ""
    message = f"uses only {first.range_in_words} of the recipe's {allowed}{others}"
    hint = "Haze, snow and thermal cameras look like this. For other photos, check the scaling."
    message += _likely_cause(first, values, narrows=True)
    return [_warning("narrow-range", first, message, hint)]


def _excess(m: ImageFigures, values: Values, levels: Array) -> str:
    low, high = values.limits
    if m.low.min() < low - (high - low) / 255 or m.high.max() > high + (high - low) / 255:
        return f"but the recipe gives {low:.4g} to {high:.4g}"
    return f"and channel {np.abs(levels - 127.5).max(axis=0).argmax()} is outside its own range"


def _against_each_other(measures: list[ImageFigures]) -> list[Problem]:
    varied = [m for m in measures if not m.is_flat] or measures
    low, high = median_low(m.low.min() for m in varied), median_low(m.high.max() for m in varied)
    span, step = median_low(m.span for m in varied), _typical_step(measures)
    # With steps, the whole 8-bit range is known even if every photo is dark.
    room = max(1.5 * 255 * step, 1.5 * (high - low)) if step else 16 * (high - low)
    problems = []
    for m in measures if span else ():
        if max(-m.low.min(), m.high.max()) > _ABSURD:
            message = f"has values from {m.range_in_words}, which no preprocessing gives"
            hint = "A buffer was left unfilled, or a raw file has another dtype, such as float64."
            problems.append(_error("range-outlier", m, message, hint))
            continue
        is_wide = max(m.high.max(), high) - min(m.low.min(), low) > room
        is_narrow = step and m.step and m.step < _NARROW * step and m.span < _NARROW * span
        if is_wide or is_narrow or (m.step is not None and m.span < span / 100):
            message = (
                f"has values from {m.range_in_words}, far from the others' {low:.4g} to {high:.4g}"
            )
            problems.append(_error("range-outlier", m, message, _SCALE_HINT))
    return problems


def _typical_step(measures: list[ImageFigures]) -> float | None:
    steps = [m.step for m in measures if m.step is not None]
    return (median_low(steps) or None) if steps else None


def _blank_frames(measures: list[ImageFigures], values: Values | None) -> list[Problem]:
    if not measures:
        return []
    if values:
        black = values.of(np.array(BLACK_LEVEL + 0.5))
    else:  # the set's own darkest and brightest stand in for the recipe's
        darkest = np.min([m.low for m in measures], axis=0)
        span = np.max([m.high for m in measures], axis=0) - darkest
        black = darkest + span * (BLACK_LEVEL + 0.5) / 255
    problems = []
    for m in measures:
        if not m.low.any() and not m.high.any():
            problems.append(_error("black-frame", m, "is all zeros", BLACK_HINT))
        elif (m.high < black).all():
            problems.append(_error("black-frame", m, "is black throughout", BLACK_HINT))
        elif m.is_flat:
            problems.append(_warning("flat-frame", m, "is one flat colour", FLAT_HINT))
    return problems


def _wrong_padding(
    measures: list[ImageFigures], values: Values, fill: tuple[int, int, int]
) -> list[Problem]:
    """Compares the bars' commonest colour with the fill. One photo may have its own border."""
    bars = [m.padding for m in measures if m.padding is not None and not m.is_flat]
    colours = Counter(tuple(np.rint(values.levels(bar)).astype(int).tolist()) for bar in bars)
    if not colours:
        return []
    colour, count = colours.most_common(1)[0]
    wanted = in_channel_order(np.array([[fill]], np.uint8), values.channels).ravel()
    if count < len(measures) / 4 or np.abs(wanted - np.array(colour)).max() <= 1:
        return []
    found = spell(colour[::-1] if values.channels == "bgr" else colour)
    message = f"{count:,} of {len(measures):,} images are padded with {found}, "
    message += f"but the recipe's fill is {spell(fill)}"
    return [warning("padding-colour", "", message, "Pad as the inference code does.")]


# The common mistakes that put an image's values off its recipe's range


def _likely_cause(
    m: ImageFigures, values: Values, step_error: float = 0.1, *, narrows: bool = False
) -> str:
    """Names the mistake that has the image's step, and whose range holds it most tightly.

    With `narrows`, only those count that would make a sound photo's range narrow.
    """
    fitting = {}
    for cause, (black, white) in _mistakes(values):
        spans = white - black
        if narrows and not (spans < _reach(values)).all():
            continue
        slack = spans / 100
        holds = (black - slack <= m.low).all() and (m.high <= white + slack).all()
        has_its_step = not m.step or abs(m.step * 255 / spans[len(spans) // 2] - 1) < step_error
        if holds and has_its_step and m.span > slack.max():
            fitting[cause] = spans.mean()
    return f"; likely cause: {min(fitting, key=fitting.__getitem__)}" if fitting else ""


def _is_range_of_a_mistake(low: Array, high: Array, values: Values) -> bool:
    """Whether a whole set starts at the very values that a mistake gives to black, and fits it.

    Haze and snow narrow a set's range too, but they do not start it there.
    """
    for _, (black, white) in _mistakes(values):
        spans = white - black
        # A black that the recipe takes for a colour is telling. Haze can be any grey.
        is_tinted = np.ptp(values.levels(black)) > 8
        slack, overshoot = (0.15 * spans, 0.25 * spans) if is_tinted else (spans / 400, spans / 100)
        starts_there = (low <= black + slack).all() and (low >= black - overshoot).all()
        if starts_there and (high <= white + overshoot).all() and (spans < _reach(values)).all():
            return True
    return False


def _reach(values: Values) -> Array:
    """The widest range in each channel that still counts as narrow."""
    black, white = values.of(BLACK_AND_WHITE)
    reach: Array = _NARROW * (white - black)
    return reach


def _mistakes(values: Values) -> Iterator[tuple[str, Array]]:
    """Gives each common mistake, with the values that it gives to black and white."""
    right = values.of(BLACK_AND_WHITE)
    once = "divided by 255, which this recipe is not"
    yield "not normalised", BLACK_AND_WHITE
    yield "mean and std are missing" if values.normalises else once, BLACK_AND_WHITE / 255
    yield (
        once if (values.scale or 1) == 1 else "divided by 255 twice",
        values.of(BLACK_AND_WHITE / 255),
    )
    yield "divided by 255 twice, with no mean or std", BLACK_AND_WHITE / 255 / 255
    yield "divided by 255 again after normalising", right / 255
    yield "mean and std applied without dividing by 255", values.of(BLACK_AND_WHITE * 255)
    yield "mean and std applied twice", (right - values.mean) / values.std
    yield "std is missing", right * values.std
    yield "RGB and BGR are swapped", right[:, ::-1]
    yield "scaled to -1..1", BLACK_AND_WHITE / 127.5 - 1
    yield "scaled to -0.5..0.5", BLACK_AND_WHITE / 255 - 0.5
    if len(values.mean) == 3:
        imagenet = (BLACK_AND_WHITE / 255 - IMAGENET["mean"]) / IMAGENET["std"]
        yield "ImageNet's mean is subtracted, with no std", imagenet * IMAGENET["std"]
        yield "normalised with ImageNet's mean and std", imagenet
        yield "normalised with ImageNet's mean and std, in BGR", imagenet[:, ::-1]


def _error(code: str, m: ImageFigures, message: str, hint: str) -> Problem:
    return error(code, m.place[0], message, hint, m.place[1])


def _warning(code: str, m: ImageFigures, message: str, hint: str) -> Problem:
    return warning(code, m.place[0], message, hint, m.place[1])
