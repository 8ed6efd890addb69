"""Every limit of the verdict, from both sides, on answers with a known amount of damage."""

import numpy as np
import pytest

from calibprep.evaluation.agreement import Agreement
from calibprep.evaluation.answers import answers_from
from calibprep.evaluation.answers.boxes import Boxes
from calibprep.evaluation.answers.depth import Depth
from calibprep.evaluation.answers.embedding import Embedding
from calibprep.evaluation.answers.keypoints import Keypoints
from calibprep.evaluation.answers.label import Label, Text
from calibprep.evaluation.answers.mask import Mask
from calibprep.evaluation.answers.picture import PictureAnswer
from calibprep.evaluation.answers.points import Points
from calibprep.evaluation.answers.tags import Tags
from calibprep.evaluation.class_order import ClassNames
from calibprep.evaluation.metrics import Labelled
from calibprep.evaluation.scoring import sentences
from calibprep.evaluation.signal import Signal
from calibprep.evaluation.verdict import Evidence, decide
from calibprep.problems.wording import percent

NOTHING = Boxes(np.zeros((0, 6), "f4"))
A_BOX = Boxes(np.float32([[0, 0, 100, 100, 0.9, 0]]))


def agreement_of(pairs):
    agreement = Agreement(pairs[0][0], (100, 100))
    for pair in pairs:
        agreement.add(*pair)
    return agreement


def decided(pairs, column_snr_db=20, score=None, max_loss=None, unjudged=()):
    signal, values = Signal((), {}), np.float32([[[1, -1]] * 4]).reshape(1, 1, 8, 1)
    signal.add({"out": values}, {"out": values + 10 ** (-column_snr_db / 20)})
    scores = {"answer": score} if score else {}
    evidence = Evidence(signal, unjudged, {"answer": agreement_of(pairs)}, scores, ClassNames())
    return decide(evidence, max_loss, "int8.onnx")


def verdict_of(pairs, column_snr_db=20):
    return decided(pairs, column_snr_db).verdict


def labels(changed, count=200, sure=1.0, shift=0.0, kind=int, is_bare=False):
    """Float gives its class `sure` of the probability. A changed answer is its second choice."""

    def label(value, first):
        if is_bare:
            return answers_from({"label": kind(value)}, None)["label"]
        return (Label if kind is int else Text)(kind(value), np.array([[first, 1 - first]]))

    pairs = [(label(n, sure), label(n + 1, 1 - sure)) for n in range(changed)]
    return pairs + [(label(n, sure), label(n, sure - shift)) for n in range(changed, count)]


def boxes(overlap=1.0, ratio=1.0, missed=0, added=0, count=100, classes=100):
    def one(number, width=100.0, score=0.9):
        return Boxes(np.float32([[0, 0, width, 50, score, number % classes]]))

    pairs = [(one(n), one(n, 100 * overlap, 0.9 * ratio)) for n in range(missed, count)]
    # The missed ones are all of one class, unless there are few classes.
    pairs += [(one(n * classes if classes > 100 else n), NOTHING) for n in range(missed)]
    return pairs + [(NOTHING, one(n)) for n in range(added)]


def instance_masks(overlap):
    places = np.arange(100).reshape(1, 10, 10)
    answers = (
        answers_from({"boxes": A_BOX.rows, "masks": places < n}, None) for n in (100, overlap)
    )
    return [tuple(each["masks"] for each in answers)] * 10


def keypoints(oks=1.0, flipped=0):
    """With 100 points, each has a sigma of 0.01."""
    wanted = np.tile([0.0, 0, 0.55], (1, 100, 1))
    found = wanted + np.array([np.sqrt(-np.log(oks) * 8 * 0.01**2 * 0.53 * 100**2), 0, 0])
    found[0, :flipped, 2] = 0.45
    return [(Keypoints(A_BOX, wanted), Keypoints(A_BOX, found))] * 10


def depths(wrong=0, scale=1.0):
    found = scale * np.where(np.arange(1000) < wrong, 1.3, 1.0)
    return [(Depth(np.ones((1, 1000))), Depth(found[None]))] * 10


def pictures(psnr):
    ramp = np.linspace(0, 0.5, 12).reshape(2, 2, 3)
    return [(PictureAnswer(ramp), PictureAnswer(ramp + 10 ** (-psnr / 20)))] * 10


def tags(lost):
    one = np.eye(200)
    return [(Tags(one[n]), Tags(one[n] * (n >= lost))) for n in range(200)]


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
        "classes that float was unsure of": (labels(16, sure=0.55), labels(17, sure=0.55)),
        "probabilities": (labels(0, shift=0.05), labels(0, shift=0.06)),
        "texts": (labels(4, **TEXT), labels(6, **TEXT)),
        "bare labels": (labels(5, **BARE), labels(7, **BARE)),
        "bare texts": (labels(5, **BARE, **TEXT), labels(7, **BARE, **TEXT)),
        "moved boxes": (boxes(overlap=0.885), boxes(overlap=0.875)),
        "lower scores": (boxes(ratio=0.81), boxes(ratio=0.79)),
        "missed boxes": (boxes(missed=5), boxes(missed=7)),
        "added boxes": (boxes(added=13), boxes(added=14)),
        "a small class": tuple(boxes(missed=n, count=500, classes=500) for n in (2, 3)),
        "masks": (masks(91), masks(89)),
        "points": (points(1.2), points(1.3)),
        "embeddings": (embeddings(0.981), embeddings(0.979)),
        "instance masks": (instance_masks(94), instance_masks(92)),
        "keypoints": (keypoints(0.976), keypoints(0.974)),
        "visibility": (keypoints(flipped=7), keypoints(flipped=9)),
        "depths": (depths(19), depths(21)),
        "the scale of depths": (depths(scale=1.09), depths(scale=1.11)),
        "pictures": (pictures(40.1), pictures(39.9)),
        "tags": (tags(13), tags(15)),
    },
    ("doubtful", "broken"): {
        "classes": (labels(23), labels(25)),
        "few classes": (labels(2, count=10), labels(4, count=10)),
        "texts": (labels(11, **TEXT), labels(13, **TEXT)),
        "bare labels": (labels(49, **BARE), labels(51, **BARE)),
        "moved boxes": (boxes(overlap=0.76), boxes(overlap=0.74)),
        "lower scores": (boxes(ratio=0.39), boxes(ratio=0.36)),
        "masks": (masks(71), masks(69)),
        "points": (points(2.7), points(2.8)),
        "embeddings": (embeddings(0.885), embeddings(0.875)),
        "a small class": tuple(boxes(missed=n, count=500, classes=500) for n in (9, 10)),
        "instance masks": (instance_masks(81), instance_masks(79)),
        "keypoints": (keypoints(0.885), keypoints(0.875)),
        "depths": (depths(119), depths(121)),
        "pictures": (pictures(34.1), pictures(33.9)),
        "tags": (tags(69), tags(71)),
    },
    ("sound", "cannot tell"): {
        "classes": (labels(0, count=8), labels(0, count=7)),
        "texts": (labels(0, count=50, **TEXT), labels(0, count=49, **TEXT)),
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
    assert [verdict_of(embeddings(0.99), db) for db in (10.1, 9.9)] == ["sound", "doubtful"]


ANSWERS = {
    "sound": boxes(),
    "doubtful": boxes(overlap=0.85),
    "broken": boxes(overlap=0.6),
    "faded": boxes(ratio=0.75),
    "a class invented": boxes() + [(NOTHING, A_BOX)] * 6,
    "a class lost": boxes(missed=5, count=500, classes=500),
}


def scored(loss, interval, samples=99):
    return Labelled("mAP", 50, 50 - loss, loss, interval, samples)


@pytest.mark.parametrize(
    ("answers", "score", "verdict"),
    [
        ("sound", scored(3, (2.1, 4), 20), "broken"),
        ("sound", scored(3, (2.1, 4), 19), "sound"),
        ("sound", scored(3, (1.9, 4)), "doubtful"),
        ("sound", scored(2.1, (-1, 5)), "doubtful"),
        ("sound", scored(1.1, (0.1, 1.9)), "doubtful"),
        ("sound", scored(1.1, (-0.1, 1.9)), "sound"),
        ("sound", scored(-2, (-3, -0.9)), "sound"),
        ("sound", scored(-2, (-3, -1.1)), "doubtful"),
        ("doubtful", scored(0.9, (-1, 1.9)), "sound"),
        ("doubtful", scored(0.9, (-1, 2.1)), "doubtful"),
        ("broken", scored(0, (0, 0)), "broken"),
        ("faded", scored(0, (0, 0)), "doubtful"),
        ("a class invented", scored(0, (0, 0)), "doubtful"),
        ("a class lost", scored(0, (0, 0)), "doubtful"),
    ],
)
def test_labels_settle_only_a_doubt_about_the_mean(answers, score, verdict):
    assert decided(ANSWERS[answers], score=score).verdict == verdict


@pytest.mark.parametrize(
    ("answers", "score", "unjudged", "codes"),
    [
        ("doubtful", scored(4.9, (3, 6)), (), []),
        ("doubtful", scored(4.9, (3, 7)), (), ["loss-unmeasured"]),
        ("sound", scored(4.9, (0, 9)), (), []),
        ("doubtful", scored(5.1, (3, 7)), (), ["loss-too-large"]),
        ("sound", scored(0, (0, 0), 19), (), ["loss-unmeasured"]),
        ("sound", None, (), ["loss-unmeasured"]),
        ("sound", scored(0, (0, 0)), ["out"], ["loss-unmeasured"]),
        *[(each, scored(0, (0, 0)), (), ["loss-unmeasured"]) for each in list(ANSWERS)[2:]],
    ],
)
def test_max_loss_replaces_the_limit_of_the_scores_alone(answers, score, unjudged, codes):
    gate = decided(ANSWERS[answers], score=score, max_loss=5, unjudged=unjudged).gate
    assert [problem.code for problem in gate] == codes


def test_a_verdict_is_near_a_limit_only_while_more_samples_could_move_it():
    assert decided(labels(1, count=64)).is_near_a_limit
    assert not decided(labels(0, count=500)).is_near_a_limit
    assert not decided(labels(40, count=64)).is_near_a_limit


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

    wanted, found = scored(0.3, 0.3, 0.2, 0.2), scored(0.2, 0.1, 0.2, 0.3)
    assert wanted.shown(found) == {0: True, 1: False, 3: True}
    assert found.shown(wanted) == {0: True, 3: True}


@pytest.mark.parametrize(
    ("int8", "interval", "ending"),
    [
        (55.0, (1.0, 3.9), "loses 2.4 points (95% interval 1.0 to 3.9)."),
        (57.96, (-1.1, 0.02), "gains 0.6 points (95% interval 0.0 to 1.1)."),
        (57.96, (-2.1, 0.9), "That may be chance, and the true loss may be up to 0.9."),
    ],
)
def test_a_loss_or_a_gain_in_words(int8, interval, ending):
    [sentence] = sentences([Labelled("mAP", 57.44, int8, 57.44 - int8, interval, 90)])
    assert sentence.endswith(ending)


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


def test_pixels_that_float_was_unsure_of_cost_little():
    wanted = np.arange(100).reshape(10, 10) < 50

    def verdict(margin):
        logits = np.dstack([np.zeros((10, 10)), np.where(wanted, margin, -margin)])
        return verdict_of([(Mask(wanted * 1, None, logits), Mask(np.roll(wanted, 15) * 1))] * 8)

    assert (verdict(0.1), verdict(9)) == ("sound", "broken")


def test_spaces_in_a_text_do_not_count():
    assert agreement_of([(Text("a b"), Text("ab"))]).total.kept == 1


def test_a_share_is_never_rounded_to_all_or_nothing():
    assert [
        percent(share) for share in (1, 0.9996, 0.5, 0.0004, 0)
    ] == "100% 99.9% 50% 0.1% 0%".split()
