"""What `explain` reports."""

from types import SimpleNamespace

import numpy as np

import restride as rs
from tests.support.fusing import fuse_to_new


def test_segments_add_up_and_breaks_stay_text():
    parts = [fuse_to_new(lambda x: x[::-1]).explain(np.ones(n, np.float32)) for n in (10, 30)]
    sort = SimpleNamespace(operation="sort", reason="<b>it orders values", filename="model.py", line=7)
    whole = rs.Explanation.joined(parts, [sort], "fused, since <i>it is large")
    assert (whole.passes, whole.bytes_read, whole.bytes_written, whole.backend) == (2, 160, 160, "numpy")
    assert whole.breaks == [sort] and parts[0].breaks == []
    assert "break at model.py:7: sort: <b>it orders values" in repr(whole) and "since <i>it" in repr(whole)
    page = whole._repr_html_()
    assert page.count("<svg") == 2 and "&lt;b&gt;it" in page and "&lt;i&gt;it" in page


def test_a_plain_run_has_no_passes():
    plain = rs.Explanation.joined([], remark="it draws random numbers", is_plain=True)
    assert (plain.backend, plain.passes, plain.bytes_read) == ("plain", 0, 0)
    assert "it draws random numbers" in repr(plain) and "it draws random numbers" in plain._repr_html_()
