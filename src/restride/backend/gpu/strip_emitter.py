"""The kernel of a halo group.

`run` is the strip's run and `at<n>` its place in that. `R` is a box's record, `p<n>` an operand's first element in this
strip, `w<n>` a walker's offset, `r<n>` a read's value and `v<n>` a step's.
"""

from collections.abc import Sequence

from restride.backend.gpu import variants as record
from restride.backend.gpu.arithmetic import c_type
from restride.backend.gpu.emitter import evaluate, opening, switch
from restride.backend.gpu.variants import GROUP, Variant


def strip_source(bodies: Sequence[Variant], arguments: int) -> str:
    """Its grid has a group of threads for each strip."""
    cuts, workspace = bodies[0].cuts, bodies[0].workspace
    lines = [
        *opening(arguments),
        f"SHARED u64 workspace[{max(workspace // 8, 1)}];",
        "GLOBAL const i32 *RESTRICT run = table;",
        f"while (GROUP_X >= (u32)run[{record.RUN_STOP}]) run += {record.RUN_COUNTS + cuts};",
        f"u32 strip = GROUP_X - run[{record.RUN_START}];",
    ]
    for cut in reversed(range(cuts)):
        count = f"(u32)run[{record.RUN_COUNTS + cut}]"
        lines.append(f"const u32 at{cut} = strip % {count}; strip /= {count};")
    lines += [
        f"GLOBAL const i32 *RESTRICT R = table + run[{record.RUN_RECORDS}];",
        f"for (i32 stages = run[{record.RUN_STAGES}]; stages; --stages) {{",
        f"for (i32 boxes = *R++; boxes; --boxes, R += R[{record.STRIP_SIZE}]) {{",
        f"const u32 items = R[{record.STRIP_ITEMS}], first = (THREAD - R[{record.STRIP_THREAD}]) % {GROUP};",
        "if (first < items) {",
        *switch({number: _Body(variant).lines() for number, variant in enumerate(bodies)}),
        "}",
        "}",
        "FULL_BARRIER;",  # a later stage may also overwrite the source that this one has read
        "}",
    ]
    return "\n".join([*lines, "}"])


class _Body:
    """A thread takes every `GROUP`th item of a box, `repeats` at a time."""

    def __init__(self, variant: Variant) -> None:
        self._variant, self._family = variant, variant.family
        self._spaces = ["SHARED_POINTER" if is_held else "GLOBAL" for is_held in variant.held]
        self._walkers = range(len(self._family.leaders))
        self._dtypes = {step.args[0]: step.dtype for step in self._family.expression if step.op == "read"}
        self._moves_at = record.STRIP_HEADER + record.STRIP_OPERAND * len(variant.held)

    def lines(self) -> list[str]:
        expression, repeats = self._family.expression, range(self._variant.repeats)
        still = [read for read in self._dtypes if self._family.walkers[read + 1] is None]
        lines = [*self._bases(), *self._loops(), *[self._load(read, 0) for read in still]]
        lines += ["#pragma unroll 1", f"for (u32 item = first; item < items; item += {GROUP * len(repeats)}) {{"]
        for u in repeats:  # one past the end loads the first again
            lines += self._locate(f"item + {u * GROUP} < items ? item + {u * GROUP} : item" if u else "item", u)
            lines += [self._load(read, u) for read in self._dtypes if read not in still]
        for u in repeats:
            reads = {step.args[0]: self._address(step.args[0] + 1, u) for step in expression if step.op == "address"}
            reads |= {read: f"r{read}_{0 if read in still else u}" for read in self._dtypes}
            statements, values = evaluate(expression, reads, "v", self._spaces[1:])
            dest = f"(({self._spaces[0]} {c_type(expression[-1].dtype)} *)({self._address(0, u)}))"
            lines += [f"if (item + {u * GROUP} < items) {{", *statements]
            lines += [*[f"{dest}[{lane}] = {value};" for lane, value in enumerate(values)], "}"]
        return [*lines, "}"]

    def _bases(self) -> list[str]:
        lines, family, cuts = [], self._family, self._variant.cuts
        for walker, operand in enumerate(family.leaders):
            if not self._variant.held[operand]:
                moves = [f"at{cut} * WIDE({self._moves_at + 2 * (walker * cuts + cut)})" for cut in range(cuts)]
                lines.append(f"const i64 moved{walker} = {' + '.join(moves)};")
        for operand, (slot, own) in enumerate(zip(family.slots, family.walkers)):
            at = record.STRIP_HEADER + record.STRIP_OPERAND * operand
            if self._variant.held[operand]:
                base = f"(SHARED_POINTER char *)workspace + R[{at + record.BASE}]"
            else:
                buffer = f"BUFFER(R[{at + record.SLOT}])" if slot is None else f"b{slot}"
                base = f"{buffer} + (WIDE({at + record.BASE}){'' if own is None else f' + moved{own}'})"
            lines.append(f"{self._spaces[operand]} char *const p{operand} = {base};")
        return lines

    def _loops(self) -> list[str]:
        """Their numbers are loaded once, and not for each item."""
        lines, at = [], self._moves_at + 2 * self._variant.cuts * len(self._walkers)
        for loop in range(self._variant.axes):
            fields = {"extent": record.EXTENT, "magic": record.MAGIC, "shift": record.SHIFT}
            lines += [f"const u32 {name}{loop} = R[{at + field}];" for name, field in fields.items()]
            lines += [f"const i32 s{loop}_{walker} = R[{at + record.LOOP + walker}];" for walker in self._walkers]
            at += record.LOOP + len(self._walkers)
        return lines

    def _locate(self, item: str, u: int) -> list[str]:
        lines, loops = [f"const u32 rest0_{u} = {item};"], range(self._variant.axes)
        for loop in loops[:-1]:
            rest, outer = f"rest{loop}_{u}", f"rest{loop + 1}_{u}"
            lines.append(f"const u32 {outer} = (HIGH_PRODUCT({rest}, magic{loop}) + {rest}) >> shift{loop};")
            lines.append(f"const i32 index{loop}_{u} = {rest} - {outer} * extent{loop};")
        lines.append(f"const i32 index{loops[-1]}_{u} = rest{loops[-1]}_{u};")
        for walker in self._walkers:
            terms = [f"index{loop}_{u} * s{loop}_{walker}" for loop in loops]
            lines.append(f"const i32 w{walker}_{u} = {' + '.join(terms)};")
        return lines

    def _address(self, operand: int, u: int) -> str:
        walker = self._family.walkers[operand]
        return f"p{operand}" if walker is None else f"p{operand} + w{walker}_{u}"

    def _load(self, read: int, u: int) -> str:
        kind = c_type(self._dtypes[read])
        return f"const {kind} r{read}_{u} = *({self._spaces[read + 1]} const {kind} *)({self._address(read + 1, u)});"
