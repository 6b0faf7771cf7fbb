"""LLVM IR text to machine code in this process."""

import functools
import itertools
import threading
from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm

from restride._support import background
from restride._support.errors import BackendError
from restride.backend.llvm.soft_fma import with_soft_fma
from restride.backend.llvm.target import Target, host

# An engine keeps about 9 kB for every library that it has ever linked, so engines are retired with their code.
_LINKS_PER_ENGINE = 32

# Windows grows a stack one page at a time, so a function with a larger frame first calls this, with the size in rax.
_STACK_PROBE = """
.text
__chkstk:
    movq %rsp, %r10
    movq %rsp, %r11
    subq %rax, %r11
1:  subq $4096, %r10
    testb %al, (%r10)
    cmpq %r11, %r10
    ja 1b
    retq
"""

_lock = threading.RLock()
_serials = itertools.count()

try:
    llvm.check_jit_execution()
except OSError as error:  # linking would abort the process
    raise BackendError("the llvm backend needs executable memory, which this system refuses") from error


class Code:
    """Loaded functions. The code is freed with this object, so whatever holds an address holds this too.

    Code that `is_minor` runs so little that it is compiled without optimisation, in a quarter of the time.
    """

    def __init__(self, source: str, names: Sequence[str], is_minor: bool = False) -> None:
        background.checkpoint()
        with _lock:
            builder = llvm.JITLibraryBuilder().add_object_img(compile_object(source, host(), is_minor))
            for name in names:
                builder.export_symbol(name)
            # No other library is linked, so a call to a missing helper fails here instead of crashing later.
            serial = next(_serials)
            self._engine = _engine(serial // _LINKS_PER_ENGINE)
            self._library = builder.link(self._engine, f"restride_{serial}")
        self.addresses: list[int] = [self._library[name] for name in names]


def compile_object(source: str, target: Target, is_minor: bool = False) -> bytes:
    """An object file. The only pass turns variables into registers: the IR is already what should run."""
    with _lock:
        machine, passes = _toolchain(target, 0 if is_minor else 2)
        if not target.has_fma:
            source = with_soft_fma(source)
        if target.is_windows:
            source += "".join(f'\nmodule asm "{line}"' for line in _STACK_PROBE.splitlines())
        with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
            module.triple, module.data_layout = machine.triple, str(machine.target_data)
            # A pass builder collects callbacks from each run, so none is used twice.
            with (
                llvm.create_pipeline_tuning_options(0) as options,
                llvm.create_pass_builder(machine, options) as builder,
            ):
                passes.run(module, builder)
            with background.without_gil():
                return machine.emit_object(module)


@functools.cache
def _toolchain(target: Target, level: int) -> tuple[Any, Any]:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    triple, relocation, model = target.triple, "pic", "small"
    if target.is_windows:
        # llvmlite's linker there wants ELF, and may put code and constants far apart. Calls keep Windows' ABI.
        triple, relocation, model = f"{triple}-elf", "static", "large"
        llvm.initialize_native_asmparser()
    machine = llvm.Target.from_triple(triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=level, reloc=relocation, codemodel=model
    )
    passes = llvm.create_new_module_pass_manager()
    passes.add_verifier()
    passes.add_sroa_pass()
    return machine, passes


@functools.lru_cache(1)
def _engine(generation: int) -> Any:
    # JITLink keeps a library's sections together, as the small code model needs. llvmlite does not offer it on Windows.
    return llvm.create_lljit_compiler(use_jit_link=not host().is_windows)


# A child that inherits a lock from a thread that it does not have would wait for ever.
background.fork_waits_for += _lock, llvm.ffi.lib._lock._lock
