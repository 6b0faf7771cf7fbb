"""The move from NumPy to compiled code, where no backend is named."""

import numpy as np
import pytest

from restride.graph import Source, apply
from restride.runtime import Segment


@pytest.mark.parametrize(
    ("op", "repeatable", "first"), [("exp", True, "llvm"), ("exp", False, "numpy"), ("negative", True, "numpy")]
)
def test_a_repeatable_segment_changes_its_backend_only_if_the_bits_stay(op, repeatable, first):
    x = np.linspace(-3, 3, 100)
    source = Source((), x.shape, x.dtype)
    segment = Segment([apply(op, source)], [source], repeatable=repeatable)
    assert segment.explain([x]).backend == first
    results = {segment.run([x])[0].tobytes() for _ in range(5)}
    assert segment.explain([x]).backend == "llvm"
    assert len(results) == 1 or not repeatable
