"""Gathers of a pixel's channels, which a kernel makes together because they have their offsets in common."""

from collections.abc import Sequence

from restride.plan.model import LEAVES, Access, Box, Step

_FEW_CHANNELS = 4


def _gathers(box: Box) -> list[tuple[int, Step]]:
    """Each one after the position of its address among the box's reads."""
    return [(box.expression[step.args[0]].args[0], step) for step in box.expression if step.op == "gather"]


def gathered_planes(box: Box, inner: int) -> tuple[int, ...]:
    """A short outer loop on which the gathers move and their offsets do not, if there is one."""
    gathers = _gathers(box)
    if not gathers or box.tables or box.stores:
        return ()
    needed, feeding = {step.args[1] for _, step in gathers}, []
    for position, (op, _, args) in reversed([*enumerate(box.expression)]):
        if position in needed and op in LEAVES:
            feeding.append(box.reads[args[0]])
        elif position in needed and op != "literal":
            needed.update(args)
    for loop in range(inner):
        is_shared = box.dest.strides[loop] and not any(read.strides[loop] for read in feeding)
        if is_shared and box.reads[gathers[0][0]].strides[loop] and box.extents[loop] <= _FEW_CHANNELS:
            return (loop,)
    return ()


def gathered_together(box: Box, neighbours: Sequence[tuple[int, int]]) -> tuple[tuple[int, int], ...]:
    """A kernel's `neighbours`, with the addresses that lie side by side and are used with the same offsets."""
    offsets: dict[int, set[int]] = {}
    for read, step in _gathers(box):
        offsets.setdefault(read, set()).add(step.args[1])
    found, dtypes = [*neighbours] or [(read, 0) for read in range(len(box.reads))], box.read_dtypes
    latest: dict[object, int] = {}
    for read in sorted(offsets, key=lambda read: box.reads[read].offset):
        access = box.reads[read]
        key = _apart_from_offset(access), dtypes[read], frozenset(offsets[read])
        if key in latest and not any(access.strides):
            first, distance = found[before := latest[key]]
            if access.offset - box.reads[before].offset == dtypes[read].itemsize and distance + 1 < _FEW_CHANNELS:
                found[read] = first, distance + 1
        latest[key] = read
    return tuple(found) if any(distance for _, distance in found) else ()


def _apart_from_offset(access: Access) -> Access:
    return access._replace(offset=0)


def picks_words(box: Box) -> bool:
    """Whether offsets have 32 bits, and each gather of bytes may go on for a word beyond its first pixel."""
    bytewise = [(read, step) for read, step in _gathers(box) if step.dtype.itemsize == 1]
    return bool(bytewise) and all(
        box.expression[step.args[1]].dtype.itemsize == 4 and box.reads[read].gathered[1] >= 4 for read, step in bytewise
    )
