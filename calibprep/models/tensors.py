"""One input or output of a model."""

from typing import NamedTuple

from calibprep.problems.wording import dimensions
from calibprep.recipes.values import DTYPES
from calibprep.system.arrays import Shape

Sides = tuple[int | None, ...]  # a free side is None


class TensorSpec(NamedTuple):
    name: str
    shape: Sides  # four free sides, if the model does not state its rank
    dtype: str  # as we give and get it: float32 for integers that have a scale
    has_rank: bool = True
    layout: str | None = None  # "nchw" or "nhwc", where the layers that read it show that
    quantization: tuple[float, int] | None = None  # the scale and the zero point
    stored_dtype: str = ""  # of integers that have a scale

    def __str__(self) -> str:
        sides = dimensions("?" if side is None else side for side in self.shape)
        return f"input {self.name!r} is {sides or 'one'} {self.dtype}"

    @property
    def is_bare_image(self) -> bool:
        """Whether it takes an image without a batch axis, as Faster R-CNN's 3xHxW does."""
        return len(self.shape) == 3 and (self.layout is not None or self.shape[0] == 3)

    @property
    def takes_photos(self) -> bool:
        """Whether a recipe can feed it. This is the one rule for what an image input is."""
        has_image_axes = len(self.shape) == 4 or self.is_bare_image
        if not has_image_axes or self.dtype not in DTYPES:
            return False
        return bool({self.shape[-3], self.shape[-1]} & {1, 3, None})

    @property
    def batch_size(self) -> int | None:
        return self.shape[0] if self.shape and not self.is_bare_image else None

    @property
    def sample_rank(self) -> int:
        """How many axes one sample has, unless the data shows that there is no batch axis."""
        return 3 if self.is_bare_image else max(0, len(self.shape) - 1)

    def accepts(self, sample: Shape) -> bool:
        """Whether a sample of this shape fits, in a batch or as it is."""
        return self.batches(sample) or _fits(self.shape, sample)

    def batches(self, sample: Shape) -> bool:
        """Whether a sample of this shape fits behind a batch axis."""
        return not self.has_rank or (bool(self.shape) and _fits(self.shape[1:], sample))


def _fits(sides: Sides, shape: Shape) -> bool:
    if len(sides) != len(shape):
        return False
    return all(side in (None, given) for side, given in zip(sides, shape, strict=True))
