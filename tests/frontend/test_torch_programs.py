from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.torch_programs import check_program

EXAMPLES = {"numpy": 60, "llvm": 25, "opencl": 4, "cuda": 20}


def test_whole_programs_equal_eager_pytorch(backend, scale):
    @settings(max_examples=EXAMPLES[backend] * scale)
    @given(st.integers(0, 2**32))
    def check(seed):
        check_program(seed)

    check()
