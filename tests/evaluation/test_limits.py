"""Every limit of the verdict, from both sides, on answers with a known amount of damage."""

import numpy as np
import pytest

from calibprep.evaluation.agreement import Agreement, as_counted
from calibprep.evaluation.answers import Boxes, ClassNames, Embedding, Label, Mask, Points
from calibprep.evaluation.metrics import Labelled
from calibprep.evaluation.scoring import sentence
from calibprep.evaluation.signal import OutputFigures
from calibprep.evaluation.verdict import by_answers, with_labels
from calibprep.problems.wording import percent

NOTHING = Boxes(np.zeros((0, 6), "f4"))


def agreement_of(pairs):
    agreement = Agreement(pairs[0][0], (100, 100))
    for pair in pairs:
        agreement.add(*pair)
    return agreement


def verdict_of(pairs, column_snr_db=20):
    outputs = {"out": OutputFigures("other", 20, column_snr_db)}
    return by_answers(agreement_of(pairs).evidence(), outputs)


def labels(changed, count=200, sure=1.0, shift=0.0, kind=int, is_bare=False):
    """Float gives its class `sure` of the probability. A changed answer is its second choice."""

    def label(value, first):
        probabilities = np.array([[first, 1 - first]])
        return Label(kind(value), None, None if is_bare else probabilities)

    pairs = [(label(n, sure), label(n + 1, 1 - sure)) for n in range(changed)]
    return pairs + [(label(n, sure), label(n, sure - shift)) for n in range(changed, count)]


def boxes(overlap=1.0, ratio=1.0, missed=0, added=0, count=100, classes=100):
    def one(number, width=100.0, score=0.9):
        return Boxes(np.float32([[0, 0, width, 50, score, number % classes]]))

    pairs = [(one(n), one(n, 100 * overlap, 0.9 * ratio)) for n in range(missed, count)]
    pairs += [(one(n * classes), NOTHING) for n in range(missed)]
    return pairs + [(NOTHING, one(n)) for n in range(added)]


def masks(overlap):
    places = np.arange(200).reshape(10, 20)
    return [(Mask(places < 100), Mask(places < overlap))] * 10


def points(pixels):
    return [(Points(np.zeros((4, 2))), Points(np.tile([0, pixels], (4, 1))))] * 10


def embeddings(cosine):
    other = 3 * np.array([cosine, np.sqrt(1 - cosine**2)])
    return [(Embedding(np.array([1.0, 0])), Embedding(other))] * 10


BARE, TEXT = {"is_bare": True}, {"kind": str}
SIDES = {  # the answers on one side of a limit, and those on the other
    ("sound", "doubtful"): {
        "classes": (labels(2), labels(4)),
        "classes that float was unsure of": (labels(25, sure=0.55), labels(35, sure=0.55)),
        "probabilities": (labels(0, shift=0.12), labels(0, shift=0.13)),
        "texts": (labels(4, **TEXT), labels(6, **TEXT)),
        "bare labels": (labels(5, **BARE), labels(7, **BARE)),
        "bare texts": (labels(5, **BARE, **TEXT), labels(7, **BARE, **TEXT)),
        "moved boxes": (boxes(overlap=0.885), boxes(overlap=0.875)),
        "lower scores": (boxes(ratio=0.79), boxes(ratio=0.77)),
        "missed boxes": (boxes(missed=5), boxes(missed=7)),
        "added boxes": (boxes(added=13), boxes(added=14)),
        "a small class": tuple(boxes(missed=n, count=500, classes=500) for n in (9, 10)),
        "masks": (masks(91), masks(89)),
        "points": (points(1.2), points(1.3)),
        "embeddings": (embeddings(0.981), embeddings(0.979)),
    },
    ("doubtful", "broken"): {
        "classes": (labels(11), labels(13)),
        "few classes": (labels(2, count=10), labels(4, count=10)),
        "texts": (labels(11, **TEXT), labels(13, **TEXT)),
        "bare labels": (labels(49, **BARE), labels(51, **BARE)),
        "moved boxes": (boxes(overlap=0.76), boxes(overlap=0.74)),
        "lower scores": (boxes(ratio=0.39), boxes(ratio=0.36)),
        "masks": (masks(79), masks(77)),
        "points": (points(2.7), points(2.8)),
        "embeddings": (embeddings(0.885), embeddings(0.875)),
    },
    ("sound", "cannot tell"): {
        "classes": (labels(0, count=8), labels(0, count=7)),
        "texts": (labels(0, count=16, **TEXT), labels(0, count=15, **TEXT)),
        "bare labels": (labels(0, count=30, **BARE), labels(0, count=29, **BARE)),
        "boxes": (boxes(count=8), boxes(count=7)),
    },
    ("broken", "cannot tell"): {
        "stray boxes": tuple(boxes(count=0, added=n) + [(NOTHING, NOTHING)] * 99 for n in (8, 7)),
    },
}


@pytest.mark.parametrize(("verdicts", "name"), [(v, name) for v in SIDES for name in SIDES[v]])
def test_each_limit_from_both_sides(verdicts, name):
    assert tuple(map(verdict_of, SIDES[verdicts][name])) == verdicts


def test_embeddings_that_share_a_large_mean_are_doubted_by_their_noise():
    assert [verdict_of(embeddings(0.99), db) for db in (14.1, 13.9)] == ["sound", "doubtful"]


@pytest.mark.parametrize(
    ("outputs", "verdict"),
    [
        ([("other", 9, 30.1)], "sound"),
        ([("other", 90, 29.9)], "cannot tell"),
        ([("other", 60.1)], "sound"),
        ([("other", 59.9)], "cannot tell"),
        ([("other", 40, 40), ("selection",)], "cannot tell"),
        ([("detections", 9, -5)], "cannot tell"),
    ],
)
def test_decibels_alone_clear_only_an_error_too_small_to_matter(outputs, verdict):
    assert by_answers(None, {n: OutputFigures(*each) for n, each in enumerate(outputs)}) == verdict


@pytest.mark.parametrize(
    ("before", "loss", "interval", "samples", "after"),
    [
        ("sound", 3, (2.1, 4), 20, "broken"),
        ("sound", 3, (2.1, 4), 19, "sound"),
        ("sound", 3, (1.9, 4), 99, "doubtful"),
        ("broken", 3, (1.9, 4), 99, "broken"),
        ("sound", 1.1, (0.1, 1.9), 99, "doubtful"),
        ("sound", 1.1, (-0.1, 1.9), 99, "sound"),
        ("broken", 0.9, (0.1, 1.9), 99, "sound"),
        ("doubtful", 0.9, (-1, 2.1), 99, "doubtful"),
    ],
)
def test_labels_decide_where_their_interval_does(before, loss, interval, samples, after):
    assert with_labels(before, Labelled("mAP", 50, 50 - loss, loss, interval, samples)) == after


def test_a_box_that_only_crosses_the_threshold_is_neither_missed_nor_added():
    def counts(*scores):
        pair = [Boxes(np.float32([[0, 0, 9, 9, score, 0]])) for score in scores]
        total = agreement_of([pair]).total
        return total.kept, total.missed, total.added

    assert (counts(0.26, 0.16), counts(0.26, 0.14)) == ((1, 0, 0), (0, 1, 0))
    assert (counts(0.16, 0.26), counts(0.14, 0.26)) == ((0, 0, 0), (0, 0, 1))


def test_the_boxes_that_are_shown_are_those_that_were_counted():
    def scored(*scores):
        return Boxes(np.float32([[0, 0, 9, 9, score, n] for n, score in enumerate(scores)]))

    shown = as_counted(scored(0.3, 0.3, 0.2, 0.2), scored(0.2, 0.1, 0.2, 0.3))
    assert [each.rows[:, 5].tolist() for each in shown] == [[0, 1, 3], [0, 3]]


@pytest.mark.parametrize(
    ("int8", "interval", "ending"),
    [
        (55.0, (1.0, 3.9), "loses 2.4 points (95% interval 1.0 to 3.9)."),
        (57.96, (-1.1, 0.02), "gains 0.6 points (95% interval 0.0 to 1.1), which may be chance."),
    ],
)
def test_a_loss_or_a_gain_in_words(int8, interval, ending):
    assert sentence(Labelled("mAP", 57.44, int8, 57.44 - int8, interval, 90)).endswith(ending)


def test_a_box_is_matched_once_and_within_its_class():
    wanted = Boxes(np.float32([[0, 0, 9, 9, 0.9, 0], [0, 1, 9, 9, 0.8, 0], [0, 0, 9, 9, 0.9, 1]]))
    found = Boxes(np.float32([[0, 0, 9, 9, 0.9, 0], [0, 0, 9, 9, 0.9, 2], [0, 0, 4, 9, 0.9, 1]]))
    total = agreement_of([(wanted, found)]).total
    assert (total.kept, total.missed, total.added) == (1, 2, 2)


def test_a_small_class_in_a_mask_is_not_hidden_by_a_large_one():
    road = np.ones((100, 100), int)
    with_people = road.copy()
    with_people[:2] = 2
    pairs = [(Mask(with_people), Mask(road))] * 8
    assert verdict_of(pairs) == "doubtful"
    assert list(agreement_of(pairs).sentences(ClassNames({2: "person"}))) == [
        "INT8's masks overlap float's by 96% (IoU) in 8 samples.",
        "It differs most on person (0% overlap).",
    ]


def test_spaces_in_a_text_do_not_count():
    assert agreement_of([(Label("a b"), Label("ab"))]).total.kept == 1


def test_a_share_is_never_rounded_to_all_or_nothing():
    assert [
        percent(share) for share in (1, 0.9996, 0.5, 0.0004, 0)
    ] == "100% 99.9% 50% 0.1% 0%".split()
