import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import programs, torch_programs

EXAMPLES = {
    programs: {"numpy": 180, "llvm": 36, "opencl": 5, "cuda": 18},
    torch_programs: {"numpy": 36, "llvm": 15, "opencl": 3, "cuda": 12},
}


@pytest.mark.parametrize("fuzzer", EXAMPLES, ids=["arrays", "tensors"])
def test_whole_programs_equal_their_plain_selves(fuzzer, backend, scale):
    @settings(max_examples=EXAMPLES[fuzzer][backend] * scale)
    @given(st.integers(0, 2**32))
    def check(seed):
        fuzzer.check_program(seed)

    check()
