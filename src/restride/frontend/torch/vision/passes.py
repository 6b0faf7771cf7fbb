"""Running an image's steps, a few at a time: in torchvision until their program is compiled, and then by a kernel.

A program knows the formulas of one pass and the order of its source's axes in memory. Sizes and random parameters are
its operands.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from restride._support.background import Task
from restride._support.cache import BoundedCache
from restride._support.dtypes import FLOAT32
from restride._support.layout import array_at, dense_strides
from restride._support.symbolic import Derivation
from restride.arrays.torch import numpy_dtype
from restride.frontend.log import pace, programs
from restride.frontend.log.library import LARGE, Host
from restride.frontend.numbers import Number
from restride.frontend.torch import ambient
from restride.frontend.torch.operators.table import extents
from restride.frontend.torch.vision import geometry
from restride.frontend.torch.vision.steps import Operands, Role, Step
from restride.graph import Node, Source
from restride.graph.movement import transpose
from restride.runtime import Segment, current_settings, photos, warmup
from restride.runtime.prepared import Prepared, Target
from restride.runtime.recipes import Placed
from restride.runtime.settings import Settings
from restride.runtime.symbolic_segment import SymbolicSegment
from restride.targets.torch.threads import on_its_threads

_PROGRAMS, _SIZES_COUNTED, _KERNELS_PER_PROGRAM, _SYMBOLIC_PER_PROGRAM = 512, 64, 16, 16
_SIZES_BEFORE_SYMBOLIC = 3
_LEAST_SHARE = 4  # sizes get a kernel of their own if they have one in so many of a program's runs
_LEAST_PLAIN_SECONDS, _MOST_DOUBLINGS = 4e-3, 8  # that a program takes before a compile, and twice that before the next
_COLD_TRIALS, _TRIALS = 3, 32
_STEP_SECONDS, _MISS_SECONDS = 4e-6, 1e-4  # about what is lost by noting a step, and at most by finding no kernel
_CROP, _MIRROR = (geometry.cropped,), (geometry.flipped, -1)

_programs: BoundedCache[Program] = BoundedCache(_PROGRAMS)


def forget() -> None:
    _programs.clear()


def can_run(host: Host) -> bool:
    """Whether kernels run on the host, and no setting would change what PyTorch's operators do."""
    if current_settings().backend not in (None, "llvm", "numpy"):
        return False
    modes = ambient.modes()
    return modes is not None and modes[2:] == (torch.float32, False, None) and torch._C._is_torch_function_enabled()


def is_usual(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and not tensor.requires_grad and bool(ambient.usual_keys(tensor))


def copy_with(original: Any, /, **changes: Any) -> Any:
    """A transform for one call."""
    copy: Any = object.__new__(type(original))
    object.__setattr__(copy, "__dict__", original.__dict__ | changes)
    return copy


def run(image: torch.Tensor, steps: Sequence[Step], host: Host) -> torch.Tensor:
    """Gives what torchvision's kernels would, with the same strides."""
    host.account.loss += _STEP_SECONDS * len(steps)
    at, is_new = 0, False
    while at < len(steps):
        step, end = steps[at], at + 1
        if step.role is Role.VIEW:
            image, is_new = step.plain(image), False
        elif step.role is Role.PATCH:
            image = step.plain(image, inplace=True) if is_new and image.is_contiguous() else step.plain(image)
        else:
            end = _end_of_pass(steps, at)
            is_copy = end == at + 1 and step.form[0] is geometry.flipped and not host.is_forced
            image, is_new = step.plain(image) if is_copy else _Pass(image, steps[at:end]).run(host), True
        at = end
    return image


def _end_of_pass(steps: Sequence[Step], start: int) -> int:
    """A view that is the result, or whose strides the next kernel may heed, is left to be a real one."""
    first, end = steps[start].role, start + 1
    if first is Role.LIGHT:
        for at in range(end, len(steps)):
            if steps[at].role is Role.LIGHT:
                end = at + 1
            elif steps[at].role is not Role.VIEW:
                break
    elif first is Role.SAMPLING:
        after = end
        while after < len(steps) and steps[after].form == _CROP:
            after += 1
        if after < len(steps) and steps[after].role in (Role.LIGHT, Role.COLOUR):
            end = after + (steps[after].form == _MIRROR and steps[start].form[0] is geometry.resized)
    return end


class Program:
    """`order` has the result's axes from the outermost, as torchvision lays them out. It is None until that has run.

    `plain` and `fused` are the least seconds for an element, and `unpaid` those that torchvision has taken of late.
    """

    def __init__(self, is_photo: bool) -> None:
        self.is_photo = is_photo
        self.order: list[int] | None = None
        self.kernels: dict[object, Prepared] = {}
        self.symbolic_kernels: list[SymbolicSegment] = []
        self.counts: BoundedCache[int] = BoundedCache(_SIZES_COUNTED)
        self.plain = self.fused = math.inf
        self.runs = self.trials = self.compiles = self.symbolic_tries = 0
        self.unpaid, self.is_refused = 0.0, False
        self.task: Task | None = None


class _Pass:
    def __init__(self, image: torch.Tensor, steps: Sequence[Step]) -> None:
        self._image, self._steps, self._settings = image, steps, current_settings()
        shape, strides = (*image.shape,), image.stride()
        forms, self._floats, sizes, self._work = [], list[float](), [*shape[-2:]], image.numel()
        for step in steps:
            forms.append(step.form)
            self._floats += step.floats
            sizes += step.sizes
            self._work += math.prod(step.shape)
        key = self._settings, image.dtype, shape[:-2], _arrangement(shape, strides), *forms
        self._program = _programs.get(key) or _programs.add(key, Program(self._is_photo()))
        self._sizes, self._name = sizes, (*sizes, strides)
        self._layout = shape, [stride * image.itemsize for stride in strides], numpy_dtype(image.dtype)

    def _is_photo(self) -> bool:
        """Whether it is a resize, with any crops and a flip, that the kernel for photos does."""
        (formula, *options), image = self._steps[0].form, self._image
        if formula is not geometry.resized or self._settings.backend == "numpy":
            return False
        return image.dtype is torch.uint8 and image.ndim < 4 and (options[1] or options[0] == "nearest")

    def run(self, host: Host) -> torch.Tensor:
        program = self._program
        program.runs += 1
        if host.is_forced:
            return self._forced(host)
        if host.rehearse is not None:
            return self._rehearsed(host.rehearse)
        if program.is_refused or (program.trials >= _TRIALS and program.fused > program.plain):
            host.account.tally.replays += 1
            return self._by_library()
        start = pace.clock()
        result = self._by_kernel() if program.plain < math.inf else None
        seconds = pace.clock() - start
        if result is not None:
            host.account.tally.note_kernel(seconds)
            program.fused, program.trials = min(program.fused, seconds / self._work), program.trials + 1
            if program.trials > _COLD_TRIALS:  # by the least times, since any one run may have been held up
                host.account.loss += self._work * (program.fused - program.plain)
            return result
        host.account.loss += min(seconds, _MISS_SECONDS)
        host.account.is_settled = False
        result, work = self._by_library(), self._next_compile()
        is_due = program.unpaid > _LEAST_PLAIN_SECONDS * 2**program.compiles
        if work and is_due and (program.task is None or program.task.wait()) and host.account.has_credit:
            program.compiles = min(program.compiles + 1, _MOST_DOUBLINGS)
            program.task, program.unpaid = programs.paid_task(work, host.account, is_in_the_way=True), 0.0
            programs.wait_for(program.task, host.account)
        return result

    def _forced(self, host: Host) -> torch.Tensor:
        program = self._program
        plain = self._by_library() if program.order is None or host.is_explaining else None
        if program.is_refused:
            host.note_break("a transform", "has a result whose strides no kernel gives")
            return self._by_library() if plain is None else plain
        if plain is not None and host.is_explaining:
            host.explanations[program] = self._described().prepared(self._settings).explain()  # type: ignore[attr-defined]
            host.has_large_work |= self._work >= LARGE
            return plain
        start = pace.clock()
        result, seconds = self._by_kernel_made_now()
        host.account.tally.note_kernel(seconds)
        host.account.tally.compile_seconds += pace.clock() - start - seconds
        return result

    def _rehearsed(self, rehearse: Callable[..., None]) -> torch.Tensor:
        start, result = pace.clock(), self._by_library()
        seconds, runs = pace.clock() - start, _COLD_TRIALS * (not self._program.is_refused)
        rehearse(
            self._program, self._work, lambda: seconds, lambda: [self._by_kernel_made_now()[1] for _ in range(runs)]
        )
        return result

    def _by_kernel_made_now(self) -> tuple[torch.Tensor, float]:
        """The result, and the time of the kernel alone."""
        for compiles in itertools.count():
            start = pace.clock()
            if (result := self._by_kernel()) is not None:
                break
            may_be_symbolic = compiles < 2 and self._settings.backend != "numpy"  # a symbolic graph, then its recipe
            if may_be_symbolic and (work := self._next_compile()) is not None:
                work()
            else:
                _compile(self._program, self._name, self._described(), self._settings)
        return result, pace.clock() - start

    def _by_library(self) -> torch.Tensor:
        program, result, start = self._program, self._image, pace.clock()
        for step in self._steps:
            result = step.plain(result)
        seconds = pace.clock() - start
        if program.order is not None:  # the first run loads code
            program.plain, program.unpaid = min(program.plain, seconds / self._work), program.unpaid + seconds
        shape, strides = result.shape, result.stride()
        if program.order is None:
            program.order = sorted(range(len(shape)), key=lambda axis: (-strides[axis], -shape[axis]))
        if self._steps[-1].role is not Role.VIEW and _strides_of(shape, (*program.order,)) != strides:
            program.is_refused = True
        return result

    def _by_kernel(self) -> torch.Tensor | None:
        program = self._program
        if program.is_photo and photos.resize is not None and (result := self._as_photo(photos.resize)) is not None:
            return result
        if (kernel := program.kernels.get(self._name)) is not None:
            result, inputs, outs = self._arrays()
            on_its_threads(kernel.resumable(inputs, outs))
            return result
        for symbolic in program.symbolic_kernels:
            if (instance := symbolic.instance(self._sizes)) is not None:
                result, inputs, outs = self._arrays()
                arrays = [*inputs, *instance.held]
                made = on_its_threads(symbolic.recipes.run, instance.numbers, arrays, self._settings, outs)
                return None if made is None else result
        return None

    def _as_photo(self, resize: Callable[..., bool]) -> torch.Tensor | None:
        (first, *crops), (shape, strides, dtype) = self._steps, self._layout
        is_mirrored = bool(crops) and crops[-1].form == _MIRROR
        crops = crops[: len(crops) - is_mirrored]
        kept, extra = self._steps[-1].shape, 3 - len(shape)
        result = torch.empty_permuted(kept, self._program.order, dtype=torch.uint8)
        source = array_at(self._image.data_ptr(), (1,) * extra + shape, [0] * extra + strides, dtype)
        dest = array_at(result.data_ptr(), (1,) * extra + kept, (0,) * extra + result.stride(), dtype)
        corner = [sum([crop.sizes[axis] for crop in crops]) for axis in (0, 1)] if crops else (0, 0)
        return result if resize(source, dest, first.form[1], first.sizes, corner, is_mirrored) else None

    def _arrays(self) -> tuple[torch.Tensor, list[Any], list[Any]]:
        """A new result, and what a kernel takes."""
        last, order = self._steps[-1], self._program.order
        assert order is not None
        result = torch.empty_permuted(last.shape, order, dtype=last.dtype)
        out = array_at(result.data_ptr(), [last.shape[axis] for axis in order], None, numpy_dtype(last.dtype))  # type: ignore[arg-type]
        return result, [array_at(self._image.data_ptr(), *self._layout), np.array(self._floats or [0], FLOAT32)], [out]

    def _described(self) -> _Described:
        forms = [step.form for step in self._steps]
        return _Described(forms, self._layout, len(self._floats) or 1, self._program.order, self._sizes)

    def _next_compile(self) -> Callable[[], object] | None:
        """What would let a kernel serve these sizes, if that is worth making."""
        program = self._program
        if program.is_photo and not photos.is_tried:
            return photos.load
        count = program.counts.add(self._name, program.counts.get(self._name, 0) + 1)
        is_common = count > 1 and count * _LEAST_SHARE >= program.runs - program.trials
        if is_common and len(program.kernels) < _KERNELS_PER_PROGRAM:
            return functools.partial(_compile, program, self._name, self._described(), self._settings)
        if len(program.counts) < _SIZES_BEFORE_SYMBOLIC:
            return None
        return functools.partial(_add_symbolic, program, self._described(), self._settings)


@functools.lru_cache(256)
def _strides_of(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides = dict(zip(order, dense_strides([shape[axis] for axis in order])))
    return tuple([strides[axis] for axis in range(len(order))])


def _arrangement(shape: Sequence[int], strides: Sequence[int]) -> tuple[Any, ...]:
    """All that PyTorch heeds when it lays out a result: the order of the strides, and which leave no gap."""
    pairs = sorted(zip(strides, shape, range(len(shape))))
    found, reach = [], 1
    for stride, extent, axis in pairs:
        found.append((axis, stride == reach, stride > 0))
        reach = stride * extent
    return tuple(found)


class _Described(NamedTuple):
    """All that a compile needs, and no tensor. `layout` is the source's, and `sizes` begin with its last extents."""

    forms: list[tuple[Any, ...]]
    layout: Any
    floats: int
    order: Any
    sizes: list[Any]

    def graph(self) -> tuple[Node, list[Source]]:
        shape, _, dtype = self.layout
        sources = [Source((), (*shape[:-2], *self.sizes[:2]), dtype), Source((), (self.floats,), FLOAT32)]
        node: Node = sources[0]
        given = Operands(sources[1], iter(self.sizes[2:]))
        for formula, *options in self.forms:
            node = formula(node, given, *options)
        return transpose(node, self.order), sources

    @property
    def strides(self) -> list[tuple[int, ...]]:
        return [(*self.layout[1],), (FLOAT32.itemsize,)]

    def prepared(self, settings: Settings) -> Prepared:
        node, sources = self.graph()
        target = Target(node, dense_strides(extents(node), node.dtype.itemsize))
        return Prepared(dict(zip(sources, self.strides)), [target], settings)


def _compile(program: Program, name: object, described: _Described, settings: Settings) -> None:
    with warmup.compiling("now"):
        kernel = described.prepared(settings)
        program.is_refused |= not kernel.compile() and settings.backend is None
        program.kernels[name] = kernel


def _add_symbolic(program: Program, described: _Described, settings: Settings) -> None:
    """A recipe for these sizes, of a graph on symbolic sizes that is made if none passes its guards."""
    symbolic = next((each for each in program.symbolic_kernels if each.instance(described.sizes) is not None), None)
    if symbolic is None:
        if program.symbolic_tries >= _SYMBOLIC_PER_PROGRAM:
            return
        program.symbolic_tries += 1
        derivation = Derivation(Number)
        node, sources = described._replace(sizes=[*map(derivation.input, described.sizes)]).graph()
        symbolic = SymbolicSegment(Segment([node], [*sources], frozen=True), derivation)
        program.symbolic_kernels = [*program.symbolic_kernels, symbolic]
    instance = symbolic.instance(described.sizes)
    if instance is not None and symbolic.recipes.may_add():
        strides = [*described.strides, *[held.strides for held in instance.held]]
        symbolic.recipes.add(instance.numbers, Placed(strides, [0]), settings)  # PyTorch aligns a new tensor
