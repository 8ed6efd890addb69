import pytest

import calibprep as cp


@pytest.mark.parametrize(("format", "side"), [("npy", 48), ("raw", 16), ("ppm", 48), ("png", 16)])
def test_a_set_of_another_size_has_one_error(photos, format, side):
    cp.build(photos, "set", cp.Recipe(width=32, height=32, scale=1), format=format, count=3)
    assert [problem.code for problem in cp.validate("set", size=side).problems] == ["wrong-size"]
