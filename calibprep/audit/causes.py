"""The common mistakes that put an image's values off its recipe's range."""

from collections.abc import Iterator

from calibprep.audit.measuring import Measure
from calibprep.formats.header import Array
from calibprep.recipes.presets import IMAGENET
from calibprep.recipes.recipe import Recipe
from calibprep.recipes.values import BLACK_AND_WHITE, value_of


def likely_cause(m: Measure, recipe: Recipe) -> str:
    """Of the mistakes with the image's step, the one whose range holds it most tightly."""
    fitting = {}
    for cause, ends in _mistakes(recipe):
        spans = ends[1] - ends[0]
        slack = spans / 100
        holds = (ends[0] - slack <= m.low).all() and (m.high <= ends[1] + slack).all()
        has_its_step = not m.step or abs(m.step * 255 / spans.mean() - 1) < 0.1
        if holds and has_its_step and m.span > slack.max():
            fitting[cause] = spans.mean()
    return f"; likely cause: {min(fitting, key=fitting.__getitem__)}" if fitting else ""


def _mistakes(recipe: Recipe) -> Iterator[tuple[str, Array]]:
    """Each with the values that black and white then get."""
    right = value_of(recipe, BLACK_AND_WHITE)
    normalises = any(recipe.mean) or set(recipe.std) != {1}
    once = "divided by 255, which this recipe is not"
    yield "not normalised", BLACK_AND_WHITE
    yield "mean and std are missing" if normalises else once, BLACK_AND_WHITE / 255
    yield (
        once if (recipe.scale or 1) == 1 else "divided by 255 twice",
        value_of(recipe, BLACK_AND_WHITE / 255),
    )
    yield "divided by 255 twice, with no mean or std", BLACK_AND_WHITE / 255 / 255
    yield "divided by 255 again after normalising", right / 255
    yield "mean and std applied without dividing by 255", value_of(recipe, BLACK_AND_WHITE * 255)
    yield "mean and std applied twice", (right - recipe.mean) / recipe.std
    yield "std is missing", right * recipe.std
    yield "RGB and BGR are swapped", right[:, ::-1]
    yield "scaled to -1..1", BLACK_AND_WHITE / 127.5 - 1
    if len(recipe.mean) == 3:
        imagenet = (BLACK_AND_WHITE / 255 - IMAGENET["mean"]) / IMAGENET["std"]
        yield "normalised with ImageNet's mean and std", imagenet
        yield "normalised with ImageNet's mean and std, in BGR", imagenet[:, ::-1]
