"""Splitting against plain arithmetic: the parts cover each index once, and their rows have the right values."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from restride._support.layout import dense_strides, every_offset
from restride.graph import Iota
from restride.plan.piece import DEST, FREE, PINNED, RESULT, Draft, Piece, UnfusableError
from restride.plan.splitting import SCRATCH, coordinate, cut, divide, quotient, restride


def piece_of(extents, row, tag=FREE):
    """The destination's row numbers the indices, so that each can be found again in the parts."""
    draft = Draft(0, Iota((), 1))
    draft.allowance = 10**6
    return Piece(draft, tuple(extents), (tag,) * len(extents), {DEST: (0, *dense_strides(extents)), RESULT: row}, {})


def values(piece, row):
    return every_offset(piece.extents, row[1:], row[0]).reshape(-1)


def assembled(parts):
    """Each part's row, put back in the order of the whole."""
    numbers = np.concatenate([values(part, part.rows[DEST]) for part, _ in parts])
    assert sorted(numbers) == list(range(len(numbers)))
    return np.concatenate([values(part, row) for part, row in parts])[np.argsort(numbers)].tolist()


def check_division(extents, row, divisor):
    piece = piece_of(extents, row)
    expected = values(piece, row) // divisor
    whole = quotient(piece, row, divisor)
    grid = expected.reshape(extents)
    is_affine = all(len(set(np.diff(grid, axis=axis).flat)) <= 1 for axis in range(len(extents)))
    assert (whole is not None) == is_affine
    parts = divide(piece, RESULT, divisor)
    assert assembled(parts) == expected.tolist()
    assert len(parts) == piece.draft.live


def check_cut(extents, row, thresholds):
    piece = piece_of(extents, row)
    expected = values(piece, row).tolist()
    parts = cut(piece, RESULT, thresholds)
    assert assembled([(part, part.rows[RESULT]) for part in parts]) == expected
    for part in parts:
        assert len(set(np.searchsorted(thresholds, values(part, part.rows[RESULT]), "right"))) == 1


@pytest.mark.parametrize("extents", [(7,), (2, 3), (4, 4)])
def test_every_small_row(extents):
    for row in itertools.product(range(3), *[range(-3, 5)] * len(extents)):
        for number in (2, 3, 4):
            check_division(extents, row, number)
            check_cut(extents, row, [number])


@st.composite
def rows(draw):
    extents = draw(st.lists(st.integers(1, 9), min_size=1, max_size=3))
    return extents, tuple(draw(st.integers(-60, 60)) for _ in range(len(extents) + 1))


@settings(max_examples=100)
@given(rows(), st.integers(1, 40), st.sets(st.integers(-100, 100), max_size=4))
def test_random_rows(case, divisor, thresholds):
    check_division(*case, divisor)
    check_cut(*case, sorted(thresholds))


@settings(max_examples=100)
@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.data())
def test_a_flat_index_becomes_an_address_and_a_coordinate(shape, data):
    """The piece is a transposed walk over some other shape with as many elements."""
    other = data.draw(st.permutations(shape))
    order = data.draw(st.permutations(range(len(shape))))
    extents, row = [other[axis] for axis in order], (0, *[dense_strides(other)[axis] for axis in order])
    strides = [data.draw(st.integers(-20, 20)) for _ in shape]
    place = np.unravel_index(values(piece_of(extents, row), row), shape)
    parts = restride(piece_of(extents, row), RESULT, shape, strides, 5)
    assert assembled([(part, part.rows[RESULT]) for part in parts]) == (5 + np.dot(strides, place)).tolist()
    parts = coordinate(piece_of(extents, row), RESULT, shape, len(shape) // 2, SCRATCH)
    assert assembled([(part, part.rows[SCRATCH]) for part in parts]) == place[len(shape) // 2].tolist()


def test_a_periodic_remainder_takes_few_parts_however_long_the_loop():
    assert len(divide(piece_of([10**12 + 1], (1, 1)), RESULT, 7)) <= 3


def test_loops_that_may_not_be_split_and_the_budget_both_refuse():
    with pytest.raises(UnfusableError, match="evenly strided"):
        cut(piece_of([9], (0, 1), PINNED), RESULT, [4])
    piece = piece_of([1000, 1001], (0, 1, 1000))
    piece.draft.allowance = 400
    with pytest.raises(UnfusableError, match="400 boxes"):
        divide(piece, RESULT, 1001)
