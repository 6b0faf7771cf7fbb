"""The chain fuzzer's long mode: `python tests/support/fuzz.py --backend llvm --chains 100000`."""

import argparse
import contextlib
import ctypes
import mmap
import random
import sys
import traceback
from unittest import mock

import chains
import numpy as np
from oracle import assert_same

import restride as rs
from restride.backend import llvm
from restride.backend.llvm import table
from restride.backend.llvm.target import Target
from restride.runtime import recipes
from tests.support.fusing import fuse_to_new


def guarded(rng, x):
    """A copy with the same strides, whose first or last byte touches a page that may not be accessed."""
    if not x.size:
        return x
    low, high = (end - x.ctypes.data for end in np.lib.array_utils.byte_bounds(x))
    inner = -((low - high) // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * mmap.PAGESIZE), np.uint8)
    for page in (0, mmap.PAGESIZE + inner):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + page), mmap.PAGESIZE, 0) == 0
    copy = np.ndarray(x.shape, x.dtype, memory, mmap.PAGESIZE + rng.choice([-low, inner - high]), x.strides)
    copy[...] = x
    return copy


@contextlib.contextmanager
def schedule_like_large_work(rng, vector_bytes, **fixed):
    """Shrink the CPU scheduler's thresholds, so that small arrays take the paths of large ones."""
    tuning = llvm.tuning_for(llvm.host())._replace(
        unblocked_up_to=0,
        streams_from=rng.choice([0, 0, 1 << 40]),
        streams_mostly_writes=True,
        block=rng.choice([256, 2048]),
        staged_block=rng.choice([128, 512, 4096]),
        shortest_flush=64,
        transposed_run=(run := rng.choice([64, 256])),
        source_run=run,
        accumulate_block=rng.choice([64, 2048]),
        reduce_block=[64, 2048][vector_bytes == 32],
        round=rng.choice([256, 4096, 1 << 20]),
        smallest_chunk=rng.choice([512, 8192]),
        small_group=rng.choice([1, 1, 256]),
        lagging_block=rng.choice([256, 4096]),
        largest_block=rng.choice([256, 1 << 17]),
        largest_cell=rng.choice([256, 16384]),
    )
    with (
        mock.patch.object(llvm, "tuning_for", lambda _: tuning._replace(**fixed)),
        mock.patch.object(Target, "vector_bytes", vector_bytes),
        mock.patch("restride.runtime.executable._THREADED_FROM_BYTES", 0),
    ):
        yield


@contextlib.contextmanager
def recipes_at_once():
    """Run every plan that can be a recipe as one, though its sizes never vary."""
    recipes._by_pattern.clear()
    with mock.patch.object(recipes, "_MISSES_BEFORE_RECIPE", 1):
        yield


def check_chain(rng, dtypes, place=lambda rng, x: x, largest=chains.LARGEST):
    """One random chain against step-by-step NumPy, into a new result or an oddly laid out `out=`."""
    chain = chains.random_chain(rng, dtypes, largest=largest)
    out = None
    if rng.random() < 0.25:
        out = chains.as_users_hold_it(rng, chains.values(rng, chain.expected.shape, chain.expected.dtype))
        out = out if out.flags.writeable and out.dtype.isnative else None
    elif place is guarded:
        out = np.empty(chain.expected.shape, chain.expected.dtype)
    out = None if out is None else place(rng, out)
    try:
        result = fuse_to_new(chain.apply)(place(rng, chain.input), out=out)
    except Exception as error:
        error.add_note(repr(chain))
        raise
    assert result is out or (result.flags.c_contiguous and not np.may_share_memory(result, chain.input))
    assert_same(result, chain.expected, chain)


def dtypes_for(backend):
    return chains.NUMBERS + chains.WORDS + (chains.REFERENCES if backend == "numpy" else [])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="llvm")
    parser.add_argument("--chains", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--guarded", action="store_true", help="put inputs and outputs against guard pages")
    parser.add_argument("--largest", type=int, default=chains.LARGEST, help="elements in any step; fewer run faster")
    options = parser.parse_args()
    failures = 0
    table._kernels.capacity = 30_000  # most of a long run is compiling
    with rs.config(backend=options.backend):
        for seed in range(options.first_seed, options.first_seed + options.chains):
            rng, as_large = random.Random(seed), options.backend == "llvm" and seed % 2
            try:
                with (
                    schedule_like_large_work(rng, rng.choice([16, 32, 32, 64]))
                    if as_large
                    else contextlib.nullcontext(),
                    recipes_at_once() if seed % 4 > 1 else contextlib.nullcontext(),
                ):
                    check_chain(rng, dtypes_for(options.backend), *[guarded] * options.guarded, largest=options.largest)
            except Exception:
                failures += 1
                print(f"seed {seed}\n{traceback.format_exc(limit=-3)[-2000:]}", flush=True)
    print(f"{options.chains - failures} passed, {failures} failed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
