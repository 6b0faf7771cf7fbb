"""The chain fuzzer on code for another processor, which this one must be able to run. Other arguments go to fuzz.py.

`python tests/support/fuzz_processors.py --vectors sse4 --line 128 --page 16384 --chains 1000`
"""

import argparse
import mmap
import sys
from unittest import mock

from restride._support import system

PROCESSORS = {
    "sse4": ("x86-64-v2", "+sse4.2"),
    "avx2": ("x86-64-v3", "+avx2,+f16c,+fma"),
    "avx512": ("x86-64-v4", "+avx2,+f16c,+fma,+avx512bw"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vectors", choices=PROCESSORS)
    parser.add_argument("--line", type=int, choices=[64, 128], default=system.line_bytes())
    parser.add_argument("--page", type=int, default=min(mmap.PAGESIZE, 16384))
    options, sys.argv[1:] = parser.parse_known_args()
    with mock.patch.object(system, "line_bytes", lambda: options.line), mock.patch("mmap.PAGESIZE", options.page):
        from restride.backend.llvm import target
    assert (options.line, options.page) == (target.LINE, target.PAGE)
    if options.vectors:
        cpu, features = PROCESSORS[options.vectors]
        if missing := set(features.split(",")) - set(target.host().features.split(",")):
            sys.exit(f"this processor lacks {', '.join(sorted(missing))}")
        target.host.cache_clear()
        with (
            mock.patch.object(target.llvm, "get_host_cpu_name", lambda: cpu),
            mock.patch.object(target.llvm, "get_host_cpu_features", lambda: mock.Mock(flatten=lambda: features)),
        ):
            assert target.host().cpu == cpu
    import fuzz

    return fuzz.main()


if __name__ == "__main__":
    sys.exit(main())
