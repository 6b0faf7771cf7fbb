import random

from fuzz import check_chain, dtypes_for, recipes_at_once
from hypothesis import given, settings
from hypothesis import strategies as st

EXAMPLES = {"numpy": 200, "llvm": 60, "opencl": 5, "cuda": 60}


def test_chains_equal_step_by_step_numpy(backend, scale):
    @settings(max_examples=EXAMPLES[backend] * scale)
    @given(st.integers(0, 2**32))
    def check(seed):
        check_chain(random.Random(seed), dtypes_for(backend))

    check()


def test_chains_as_recipes(on_llvm, scale):
    for seed in range(30 * scale):
        with recipes_at_once():
            check_chain(random.Random(seed), dtypes_for("llvm"))
