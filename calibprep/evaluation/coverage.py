"""Which of a model's outputs the answers can speak for."""

from collections.abc import Sequence

import numpy as np

from calibprep.evaluation.answers.boxes import Boxes
from calibprep.evaluation.interpretation import Interpretation, finite, samples_of
from calibprep.evaluation.overlap import iou
from calibprep.evaluation.own_code import OwnDecoder, OwnMetric, unread_columns
from calibprep.evaluation.signal import Columns, OutputSignal, Signal
from calibprep.runtimes import Outputs, Runner
from calibprep.sampling.regions import Origin
from calibprep.stream.samples import Batches
from calibprep.system.arrays import Array

Telling = Sequence[tuple[Outputs, Origin]]  # the samples in which the float model finds most

_MIRRORED_IOU, _LEAST_MIRRORED = 0.6, 0.5


class Coverage:
    """It depends on the float model alone, so what is found once serves every candidate."""

    def __init__(self, reading: Interpretation, batches: Batches, reference: Runner) -> None:
        self._reading, self._batches, self._reference = reading, batches, reference
        self._boxes_follow_a_mirror: bool | None = None
        self._unread_by_own_code: dict[tuple[str, int | None], Array] = {}

    def is_borne_out(self, telling: Telling, has_fitting_labels: bool) -> bool:
        """Whether the outputs are decoded. A guess counts only with proof from the float model."""
        if (decoder := self._reading.decoder) is None:
            return False
        if decoder.certainty == "certain" or has_fitting_labels:
            return True
        if self._boxes_follow_a_mirror is None:
            flags = [flag for sample in telling for flag in self._are_mirrored(*sample)]
            self._boxes_follow_a_mirror = bool(flags and np.mean(flags) >= _LEAST_MIRRORED)
        return self._boxes_follow_a_mirror

    def _are_mirrored(self, outputs: Outputs, origin: Origin) -> list[bool]:
        """For each confident box, whether it moves with the photo, as a misread one does not."""
        reading, name = self._reading, self._reading.photo_input
        boxes = reading.answers(outputs, origin).get("boxes")
        if name is None or reading.size is None or not isinstance(boxes, Boxes):
            return []
        (width, height), count = reading.size, self._batches.batch_size
        feed = self._batches.read([origin] * count)
        is_channels_first = feed[name].shape[-2:] == (height, width)
        feed[name] = np.flip(feed[name], -1 if is_channels_first else -2).copy()
        results = samples_of(self._reference.run(feed, [origin.place] * count), count)[0]
        mirrored = reading.answers(results, origin)["boxes"]
        assert isinstance(mirrored, Boxes)
        left, top, right, bottom = mirrored.from_score(boxes.confident / 2).rows[:, :4].T
        found = np.column_stack([width - right, top, width - left, bottom])
        wanted = boxes.from_score(boxes.confident).rows
        return [bool((iou(box, found) >= _MIRRORED_IOU).any()) for box in wanted]

    def unjudged(
        self, signal: Signal, telling: Telling, is_decoded: bool, metric: OwnMetric | None
    ) -> list[str]:
        """The outputs in which some columns are not read, and are not clean either."""
        decoder = self._reading.decoder if is_decoded else None
        own_code: list[OwnDecoder | OwnMetric] = [metric] if metric else []
        if decoder and isinstance(decoder.decode, OwnDecoder):
            own_code.append(decoder.decode)

        def is_judged(name: str, output: OutputSignal) -> bool:
            if decoder and name in decoder.reads:
                unread = decoder.unread_columns.get(name)
                return unread is None or any(view.are_clean(unread) for view in output.views)
            if output.is_clean or not own_code:
                return output.is_clean
            if not output.views:
                return not self._unread_by(own_code, telling, name, None).any()
            return all(
                view.are_clean() or view.are_clean(self._unread_by(own_code, telling, name, view))
                for view in output.views
            )

        return [name for name, output in signal.outputs.items() if not is_judged(name, output)]

    def _unread_by(
        self,
        own_code: list[OwnDecoder | OwnMetric],
        telling: Telling,
        name: str,
        view: Columns | None,
    ) -> Array:
        key = name, view.axis if view else None
        if key not in self._unread_by_own_code:
            samples = [(finite(outputs), origin) for outputs, origin in telling]
            functions = [each.returned for each in own_code]
            self._unread_by_own_code[key] = unread_columns(functions, samples, name, view)
        return self._unread_by_own_code[key]
