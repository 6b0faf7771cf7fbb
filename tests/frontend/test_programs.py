from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.programs import check_program

EXAMPLES = {"numpy": 300, "llvm": 60, "opencl": 6, "cuda": 30}


def test_whole_programs_equal_their_plain_selves(backend, scale):
    @settings(max_examples=EXAMPLES[backend] * scale)
    @given(st.integers(0, 2**32))
    def check(seed):
        check_program(seed)

    check()
