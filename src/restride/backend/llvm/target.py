"""The processor that code is generated and tuned for."""

import functools
import mmap
from typing import NamedTuple

import llvmlite.binding as llvm

from restride._support import system

LINE = system.line_bytes()
PAGE = min(mmap.PAGESIZE, 16 << 10)  # a staged block is nearly a page, and must fit the nearest cache


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str
    level1_bytes: int = 32 << 10
    level2_bytes: int = 512 << 10
    last_level_bytes: int = 16 << 20

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_windows(self) -> bool:
        return "windows" in self.triple

    @property
    def vector_bytes(self) -> int:
        return 64 if "+avx512bw" in self.features else 32 if "+avx2" in self.features else 16

    @property
    def native_half(self) -> bool:
        """Whether float16 converts in one instruction. Elsewhere LLVM would call a helper that does not exist."""
        return "+f16c" in self.features or self.triple.startswith(("aarch64", "arm64"))

    @property
    def has_fma(self) -> bool:
        return "+fma" in self.features.split(",") or self.triple.startswith(("aarch64", "arm64"))


@functools.cache
def host() -> Target:
    sizes = {cache.level: cache.size for cache in system.data_caches()}
    caches = (sizes[1], sizes[2], sizes[max(sizes)]) if {1, 2} <= sizes.keys() else ()
    # SSE4a's shuffles have no AVX encoding, and stall the vector code around them.
    features = llvm.get_host_cpu_features().flatten().replace("+sse4a", "-sse4a")
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features, *caches)
