"""Under a profiler or a debugger, Python writes past a buffer if a table of lines is longer than its code."""

import pytest

from restride.frontend.capture.rewriting import rewritten


@pytest.mark.parametrize("column", [100, 126, 140, 250, 300])
def test_a_twin_of_long_lines_has_a_sound_table(column):
    namespace = {}
    exec(f"def f(a):\n    b = a\n    c = {' ' * column}b + a\n    return {' ' * column}c * b\n", namespace)
    twin = rewritten(namespace["f"].__code__)
    assert [*twin.co_lines()][-1][1] == len(twin.co_code)
    assert {line for *_, line in twin.co_lines()} <= {None, 1, 2, 3, 4}
