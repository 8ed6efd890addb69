import pytest
from drawing import codes

import calibprep as cp


@pytest.mark.parametrize(
    ("format", "side", "expected"),
    [
        ("npy", 48, {"wrong-size", "wrong-shape"}),
        ("raw", 16, {"wrong-size", "wrong-shape"}),
        ("ppm", 48, {"wrong-size"}),
        ("png", 16, {"wrong-size", "oversized"}),
    ],
)
def test_a_set_of_another_size_has_the_codes_of_every_release(photos, format, side, expected):
    cp.build(photos, "set", cp.Recipe(width=32, height=32, scale=1), format=format, count=3)
    assert sorted(codes(cp.validate("set", width=side, height=side).problems)) == sorted(expected)
