import io
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from readers import READERS, exercise

from calibprep.formats import FORMATS

gaps = st.text(" \t\r\n", min_size=1, max_size=3).map(str.encode)
edits = st.lists(
    st.tuples(st.integers(0, 9999), st.integers(0, 4), st.binary(max_size=4)), max_size=4
)


def inspected(format, data):
    header, problems = FORMATS[format].inspect(io.BytesIO(data), len(data))
    return header, [problem.code for problem in problems]


@given(st.integers(1, 9), st.integers(1, 9), st.lists(gaps, min_size=3, max_size=3), st.data())
def test_a_ppm_header_ends_one_byte_after_maxval(width, height, gaps, data):
    size = width * height * 3
    pixels = bytes(data.draw(st.lists(st.sampled_from(b" \n#5x"), min_size=size, max_size=size)))
    head = b"P6%b%d%b%d%b255\n" % (gaps[0], width, gaps[1], height, gaps[2])
    header, problems = inspected("ppm", head + pixels)
    assert (header.shape, header.offset, problems) == ((height, width, 3), len(head), [])
    assert inspected("ppm", head + pixels + b"\n")[1] == ["surplus-data"]
    assert inspected("ppm", (head + pixels)[: data.draw(st.integers(0, len(head) + size - 1))])[1]


@given(
    st.lists(st.integers(1, 4), min_size=1, max_size=5),
    st.sampled_from(["u1", "<i4", "<f2", ">f4", "<f8"]),
    st.sampled_from([(1, 0), (2, 0), (3, 0)]),
)
def test_npy_headers_are_read_as_numpy_writes_them(shape, dtype, version):
    out, array = io.BytesIO(), np.zeros(shape, dtype)
    np.lib.format.write_array(out, array, version)
    header, problems = inspected("npy", out.getvalue())
    assert (header.shape, header.dtype, problems) == (array.shape, array.dtype, [])


def test_endless_headers_are_refused():
    assert inspected("ppm", b"P6\n#" + b"x" * 300_000)[1] == ["bad-header"]
    assert inspected("npy", b"\x93NUMPY\x02\x00\xff\xff\xff\xff")[1] == ["bad-header"]


@pytest.mark.parametrize("reader", READERS)
@given(edits=edits)
def test_changed_bytes_raise_only_our_errors(reader, edits):
    data = bytearray(READERS[reader][2])
    for place, length, new in edits:
        place %= len(data) + 1
        data[place : place + length] = new
    exercise(reader, bytes(data), Path("set"))
