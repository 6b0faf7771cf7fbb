import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import programs, torch_programs

EXAMPLES = {
    programs: {"numpy": 300, "llvm": 60, "opencl": 6, "cuda": 30},
    torch_programs: {"numpy": 60, "llvm": 25, "opencl": 4, "cuda": 20},
}


@pytest.mark.parametrize("fuzzer", EXAMPLES, ids=["arrays", "tensors"])
def test_whole_programs_equal_their_plain_selves(fuzzer, backend, scale):
    @settings(max_examples=EXAMPLES[fuzzer][backend] * scale)
    @given(st.integers(0, 2**32))
    def check(seed):
        fuzzer.check_program(seed)

    check()
