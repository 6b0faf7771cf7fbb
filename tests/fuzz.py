"""The chain fuzzer's long mode: `python tests/fuzz.py --backend llvm --chains 100000`."""

import argparse
import random
import sys
import traceback

import chains
import numpy as np
from oracle import assert_same

import restride as rs


def check_chain(rng, dtypes):
    """One random chain against step-by-step NumPy, into a new result or an oddly laid out `out=`."""
    chain = chains.random_chain(rng, dtypes)
    out = None
    if rng.random() < 0.25:
        out = chains.as_users_hold_it(rng, chains.values(rng, chain.expected.shape, chain.expected.dtype))
        out = out if out.flags.writeable and out.dtype.isnative else None
    try:
        result = rs.fuse(chain.apply)(chain.input, out=out)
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
    options = parser.parse_args()
    failures = 0
    with rs.config(backend=options.backend):
        for seed in range(options.first_seed, options.first_seed + options.chains):
            try:
                check_chain(random.Random(seed), dtypes_for(options.backend))
            except Exception:
                failures += 1
                print(f"seed {seed}\n{traceback.format_exc(limit=-3)[-2000:]}", flush=True)
    print(f"{options.chains - failures} passed, {failures} failed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
