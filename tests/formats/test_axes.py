import pytest

from calibprep.formats.axes import AxisHints, layout_of, sample_shape

IMAGES, ANYTHING = AxisHints(), AxisHints(may_be_anything=True)


@pytest.mark.parametrize(
    ("file", "hints", "sample"),
    [
        ((5, 3, 8, 8), IMAGES, (3, 8, 8)),
        ((8, 8, 3), IMAGES, (8, 8, 3)),
        ((5, 8, 8), IMAGES, (1, 8, 8)),
        ((10, 784), IMAGES, (1, 10, 784)),
        ((10, 784), ANYTHING, (10, 784)),
        ((10, 784), AxisHints(rank=1), (784,)),
        ((10,), AxisHints(rank=0), ()),
        ((5, 8, 8), ANYTHING, (8, 8)),
        ((5, 8, 8), ANYTHING._replace(is_alone=False), (5, 8, 8)),
        ((3, 8, 8), ANYTHING, (3, 8, 8)),
        ((5, 2, 8, 8, 3), IMAGES, (8, 8, 3)),
        ((5, 2, 8, 8, 3), ANYTHING, (2, 8, 8, 3)),
        ((5, 1, 8, 8, 3), ANYTHING, (8, 8, 3)),
        ((5, 2, 8, 8, 3), ANYTHING._replace(rank=3), (8, 8, 3)),
        ((5, 2, 8, 8, 3), AxisHints(rank=4), (2, 8, 8, 3)),
        ((5, 3, 4, 8, 8), IMAGES, (3, 4, 8, 8)),
    ],
    ids=str,
)
def test_which_axes_of_a_file_are_one_sample(file, hints, sample):
    assert sample_shape(file, hints) == sample


def test_channels_are_the_usual_number_or_the_shorter_end():
    assert {layout_of(shape) for shape in [(3, 8, 8), (1, 8, 3), (6, 8, 8)]} == {"nchw"}
    assert {layout_of(shape) for shape in [(8, 8, 3), (2, 8, 4), (8, 8, 6)]} == {"nhwc"}
