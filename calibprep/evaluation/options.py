"""The options with which `compare`, `quantize` and `calibrate` judge a model."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

from calibprep.evaluation.interpretation import decode_function
from calibprep.evaluation.tasks import check_task
from calibprep.problems import UsageError, boolean


@dataclass(kw_only=True)
class Judging:
    """`compare` describes each field. They are checked at once, as the work may take minutes."""

    task: str | None = None
    decode: Any = None
    classes: Any = None
    metric: Any = None
    max_loss: float | None = None
    strict: bool = False

    def __post_init__(self) -> None:
        check_task(self.task, self.decode)
        self.strict = boolean("strict", self.strict)
        _check_max_loss(self.max_loss)
        if self.decode is not None:
            self.decode = decode_function(self.decode)


def _check_max_loss(max_loss: object) -> None:
    is_in_range = isinstance(max_loss, Real) and 0 <= float(max_loss) <= 100
    if max_loss is not None and (not is_in_range or isinstance(max_loss, bool)):
        raise UsageError(f"--max-loss is {max_loss!r}, expected points from 0 to 100")
