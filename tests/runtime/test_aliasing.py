"""Results that are written into the arrays that they are computed from."""

import numpy as np
from oracle import assert_same

from restride.graph import Source, apply
from restride.runtime import Segment


def test_an_argument_is_written_beside_a_new_result(backend):
    x = np.arange(6, dtype=np.float32)
    source = Source((), x.shape, x.dtype)
    segment = Segment([apply("add", source, source), apply("multiply", source, source)], [source])
    assert segment.explain([x], [x, None]).bytes_written >= 48
    written, new = segment.run([x], [x, None])
    assert written is x
    assert_same(x, np.arange(6, dtype=np.float32) * 2)
    assert_same(new, np.arange(6, dtype=np.float32) ** 2)
