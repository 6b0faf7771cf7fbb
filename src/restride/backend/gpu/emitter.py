"""The kernel, in the C that OpenCL and CUDA share. Each launcher's prelude defines the words in capitals."""

import itertools
from collections.abc import Mapping, Sequence

from restride._support.reductions import COMBINERS, identity_of
from restride.backend.gpu import variants as record
from restride.backend.gpu.arithmetic import c_expression, c_type
from restride.backend.gpu.variants import GROUP, MASKED_READS, TILE_HEIGHT, TILE_WIDTH, VECTOR_BYTES, WARP, Variant
from restride.plan.model import Expression, Step

_WORDS = {1: "u8", 2: "u16", 4: "u32", 8: "uint2", 16: "uint4"}
_PITCH = TILE_HEIGHT + 1  # odd, so that a column's elements lie in different banks


def opening(arguments: int) -> list[str]:
    """The start of a kernel that takes the records' table and `arguments` buffers."""
    names = [f"b{slot}" for slot in range(arguments)]
    choices = "".join(f"(slot) == {slot} ? {name} : " for slot, name in enumerate(names[:-1]))
    return [
        "#define WIDE(at) ((i64)((u64)(u32)R[at] | (u64)(u32)R[(at) + 1] << 32))",
        f"#define BUFFER(slot) ({choices}{names[-1]})",
        f"KERNEL({GROUP}) move(GLOBAL const i32 *RESTRICT table,",
        ", ".join(f"ARGUMENT({name})" for name in names) + ") {",
        " ".join(f"OPEN({name})" for name in names),
    ]


def kernel_source(bodies: Sequence[Variant], arguments: int) -> str:
    """Its grid is groups by rounds."""
    lines = [
        *opening(arguments),
        "GLOBAL const i32 *RESTRICT R = table + table[GROUP_X];",
        f"const u32 thread = THREAD, group = GROUP_X - R[{record.FIRST_GROUP}];",
        f"const u32 first = GROUP_Y * R[{record.ROUND_ITEMS}];",
        f"const u32 stop = min(first + (u32)R[{record.ROUND_ITEMS}], (u32)R[{record.ITEMS}]);",
    ]
    writers = [_Body(variant) for variant in bodies]
    if bodies[0].mode == "reduce":  # alone in its kernel, so that its barriers are in no branch
        (writer,) = writers
        return "\n".join([*lines, *writer.lines(), "}"])
    tiled = {number: writer for number, writer in enumerate(writers) if writer.variant.mode == "tiled"}
    if tiled:
        widest = max(writer.dtypes[writer.variant.transposed].itemsize for writer in tiled.values())
        lines.append(f"SHARED {'u64' if widest == 8 else 'u32'} tile[{TILE_WIDTH * _PITCH}];")
        lines += switch({number: writer.fill_tile() for number, writer in tiled.items()})
        lines.append("BARRIER;")  # outside every branch, where all devices handle it
    lines += switch({number: writer.lines() for number, writer in enumerate(writers)})
    return "\n".join([*lines, "}"])


def switch(cases: dict[int, list[str]]) -> list[str]:
    return [line for number, body in cases.items() for line in (f"if (R[{record.VARIANT}] == {number}) {{", *body, "}")]


def evaluate(
    expression: Expression, reads: Mapping[int, str], prefix: str, spaces: Sequence[str] = ()
) -> tuple[list[str], list[str]]:
    """Statements that compute an expression, and the name of each lane's value.

    `reads` has the text of each leaf, and `spaces` its address space, unless all are global.
    """

    def space(address: Step) -> str:
        return spaces[address.args[0]] if spaces else "GLOBAL"

    lines: list[str] = []
    stores: list[str] = []
    for position, step in enumerate(expression):
        names = [f"{prefix}{arg}" for arg in step.args]
        if step.op == "interleave":
            return lines + stores, names
        name, kind = f"{prefix}{position}", c_type(step.dtype)
        if step.op == "address":
            lines.append(f"{space(step)} char *{name} = {reads[step.args[0]]};")
        elif step.op == "store":
            stores.append(f"*({space(expression[step.args[0]])} {kind} *){names[0]} = {names[1]};")
        elif step.op == "gather":
            lines.append(f"const {kind} {name} = *(GLOBAL const {kind} *)({names[0]} + {names[1]});")
        else:
            text = reads[step.args[0]] if step.op == "read" else c_expression(step, expression, names)
            lines.append(f"const {kind} {name} = {text};")
    return lines + stores, [f"{prefix}{len(expression) - 1}"]


class _Body:
    """Writes one variant.

    In the kernel, `R` is the box's record and `L` a loop in it, `b<n>` a buffer, `w<n>` a walker's offset, `p<n>` an
    operand's address, `r<n>` a read's values and `v<n>` a step's. `B` is the table of bins, and `P` a patch in it.
    """

    def __init__(self, variant: Variant) -> None:
        self.variant, self.family = variant, variant.family
        expression = self.family.expression
        self.dtypes = {step.args[0]: step.dtype for step in expression if step.op == "read"}
        self.addressed = [step.args[0] for step in expression if step.op == "address"]
        self.result = c_type(expression[-1].dtype)
        self.itemsize = expression[-1].dtype.itemsize
        self.lanes = len(expression[-1].args) if expression[-1].op == "interleave" else 1
        self.inner_index, self.repeat_index = (f"w{self.family.walker_count - back}" for back in (2, 1))

    def lines(self) -> list[str]:
        bodies = {"linear": self._linear, "planes": self._linear, "tiled": self._tiled, "gather": self._gather}
        return (bodies | {"reduce": self._reduce, "scan": self._scan})[self.variant.mode]()

    def _field(self, operand: int, field: int) -> int:
        return record.HEADER + operand * record.OPERAND + field

    def _locate(self, item: str, exists: bool = False) -> list[str]:
        """Opens a block in which `p<n>` points at each operand's first element for this item, if there is one."""
        family, walkers = self.family, range(self.family.walker_count)
        lines = [
            f"u32 rest = {item};",
            "{" if exists else "if (rest < stop) {",
            f"i32 {', '.join(f'w{walker} = 0' for walker in walkers)};",
            f"GLOBAL const i32 *RESTRICT L = R + {family.loops_at};",
            "#pragma unroll 1",
            f"for (i32 left = R[{record.RANK}]; left; --left, L += {record.LOOP + len(walkers)}) {{",
            f"const u32 outer = (HIGH_PRODUCT(rest, (u32)L[{record.MAGIC}]) + rest) >> L[{record.SHIFT}];",
            f"const i32 index = rest - outer * L[{record.EXTENT}];",
            *[f"w{walker} += index * L[{record.LOOP + walker}];" for walker in walkers],
            "rest = outer;",
            "}",
        ]
        for operand, (slot, walker) in enumerate(zip(family.slots, family.walkers)):
            buffer = f"BUFFER(R[{self._field(operand, record.SLOT)}])" if slot is None else f"b{slot}"
            moved = "" if walker is None else f" + w{walker}"
            lines.append(f"GLOBAL char *p{operand} = {buffer} + WIDE({self._field(operand, record.BASE)}){moved};")
            if walker is not None and family.walkers.index(walker) == operand:
                inner, repeat = (
                    0 if (walker, loop) in self.variant.steady else f"R[{self._field(operand, field)}]"
                    for loop, field in enumerate((record.INNER_STRIDE, record.REPEAT_STRIDE))
                )
                lines.append(f"const i32 inner{walker} = {inner}, repeat{walker} = {repeat};")
        return lines

    def _address(self, operand: int, inner: str | int, repeat: str | int) -> str:
        walker, lookups = self.family.walkers[operand], self.family.lookups
        text = (
            f"p{operand}" if walker is None else f"p{operand} + ({inner} * inner{walker} + {repeat} * repeat{walker})"
        )
        if operand < len(lookups):
            steps = record.HEADER + record.OPERAND * len(self.family.slots) + 2 * sum(map(len, lookups[:operand]))
            for position, table in enumerate(lookups[operand]):
                start = self._address(len(lookups) + table, inner, repeat)
                text += f" + *(GLOBAL const i64 *)({start}) * WIDE({steps + 2 * position})"
        return text

    def _load(self, read: int, inner: str | int, repeat: str | int) -> str:
        return f"*(GLOBAL const {c_type(self.dtypes[read])} *)({self._address(read + 1, inner, repeat)})"

    def _addresses(self, inner: str | int, repeat: str | int) -> dict[int, str]:
        return {read: self._address(read + 1, inner, repeat) for read in self.addressed}

    def _store(self, values: Sequence[str], inner: str | int, repeat: str | int) -> list[str]:
        """Consecutive elements, as one vector in a variant whose destination is aligned for that."""
        address = self._address(0, inner, repeat)
        if self.variant.width == 1:
            return [f"((GLOBAL {self.result} *)({address}))[{lane}] = {value};" for lane, value in enumerate(values)]
        word = _WORDS[len(values) * self.itemsize]
        return [
            f"union {{ {word} all; {self.result} at[{len(values)}]; }} out;",
            *[f"out.at[{position}] = {value};" for position, value in enumerate(values)],
            f"*(GLOBAL {word} *)({address}) = out.all;",
        ]

    def _linear(self) -> list[str]:
        """All loads come before all stores, so that many are in flight at once."""
        width, repeats = self.variant.width, range(self.variant.repeats)
        lines = self._locate(f"first + group * {GROUP} + thread")
        lines.append(
            f"const i32 step = R[{record.REPEAT_STEP}], room = R[{record.REPEAT_EXTENT}] - {self.repeat_index};"
        )
        # A repeat past the end loads the first one again, which costs less than a branch around each load.
        lines += [f"const i32 place{u} = {u} * step < room ? {u} * step : 0;" for u in repeats]
        for read in self.dtypes:
            lines += self._load_neighbours(read)
        for u in repeats:
            lines.append(f"if ({u} * step < room) {{")
            values = []
            for v in range(width):
                reads = {read: self._loaded(read, u, v) for read in self.dtypes} | self._addresses(v, f"place{u}")
                statements, lanes = evaluate(self.family.expression, reads, f"v{v}_")
                lines += statements
                values += lanes
            lines += [*self._store(values, 0, f"place{u}"), "}"]
        return [*lines, "}"]

    def _loaded(self, read: int, repeat: int, neighbour: int) -> str:
        if self.family.walkers[read + 1] is None:
            return f"r{read}"
        if self.variant.mode == "planes" and read == self.variant.transposed:
            return f"r{read}.at[{neighbour * self.variant.repeats + repeat}]"
        return f"r{read}_{repeat}.at[{neighbour}]"

    def _load_neighbours(self, read: int) -> list[str]:
        width, repeats, dtype = self.variant.width, range(self.variant.repeats), self.dtypes[read]
        element, word = c_type(dtype), _WORDS[min(width * dtype.itemsize, VECTOR_BYTES)]
        if self.family.walkers[read + 1] is None:
            return [f"const {element} r{read} = {self._load(read, 0, 0)};"]
        if self.variant.mode == "planes" and read == self.variant.transposed:
            return [
                f"union {{ {word} all[{len(repeats)}]; {element} at[{width * len(repeats)}]; }} r{read};",
                *[f"r{read}.all[{u}] = ((GLOBAL const {word} *)p{read + 1})[{u}];" for u in repeats],
            ]
        lines = [f"union {{ {word} all; {element} at[{width}]; }} {', '.join(f'r{read}_{u}' for u in repeats)};"]
        singly = [f"r{read}_{u}.at[{v}] = {self._load(read, v, f'place{u}')};" for u in repeats for v in range(width)]
        if width == 1 or read >= MASKED_READS or self.variant.steady:
            return lines + singly
        together = [
            f"r{read}_{u}.all = *(GLOBAL const {word} *)({self._address(read + 1, 0, f'place{u}')});" for u in repeats
        ]
        return [*lines, f"if (R[{record.ALIGNED}] >> {read} & 1) {{", *together, "} else {", *singly, "}"]

    def _tile_cells(self, along_source: bool) -> tuple[list[str], list[tuple[str, str, str]]]:
        """A thread's cells of the tile: for each, its place on the inner and the repeat loop, and the test for both."""
        run, count = (TILE_HEIGHT, TILE_WIDTH) if along_source else (TILE_WIDTH, TILE_HEIGHT)
        lines = [
            *self._locate("first + group"),
            f"const i32 lane = thread % {run}, line = thread / {run};",
            f"const i32 wide = R[{record.INNER_EXTENT}] - {self.inner_index};",
            f"const i32 high = R[{record.REPEAT_EXTENT}] - {self.repeat_index};",
        ]
        cells = [("lane", f"(line + {start})")[:: -1 if along_source else 1] for start in range(0, count, GROUP // run)]
        return lines, [(x, y, f"{x} < wide && {y} < high") for x, y in cells]

    def _in_tile(self, x: str, y: str) -> str:
        dtype = self.dtypes[self.variant.transposed]
        return f"((SHARED_POINTER {c_type(dtype)} *)tile)[({x} * {_PITCH} + {y}) * {max(4 // dtype.itemsize, 1)}]"

    def fill_tile(self) -> list[str]:
        lines, cells = self._tile_cells(along_source=True)
        element = c_type(self.dtypes[self.variant.transposed])
        for number, (x, y, inside) in enumerate(cells):
            lines.append(f"const {element} t{number} = {inside} ? {self._load(self.variant.transposed, x, y)} : 0;")
        return [*lines, *[f"{self._in_tile(x, y)} = t{number};" for number, (x, y, _) in enumerate(cells)], "}"]

    def _tiled(self) -> list[str]:
        lines, cells = self._tile_cells(along_source=False)
        for x, y, inside in cells:
            reads = {read: self._load(read, x, y) for read in self.dtypes} | {
                self.variant.transposed: self._in_tile(x, y)
            }
            statements, lanes = evaluate(self.family.expression, reads | self._addresses(x, y), "v")
            lines += [f"if ({inside}) {{", *statements, *self._store(lanes, x, y), "}"]
        return [*lines, "}"]

    def _reduce(self) -> list[str]:
        """One total's terms, in the order that `ReduceStage` describes. `L` stops after the record's loops.

        Every thread must reach each shuffle and barrier, so one past the last total works on that, and stores nothing.
        """
        variant, operands = self.variant, range(1, len(self.family.slots))
        moving = [operand for operand in operands if self.family.walkers[operand] is not None]
        loops, parts, owners = range(variant.axes), range(self.lanes), GROUP // variant.warps
        staged = self.lanes * variant.accumulators // variant.team * variant.repeats * GROUP
        lines = [f"SHARED {self.result} staged[{staged}];"] * (variant.warps > 1)
        lines += [f"SHUFFLE_SPACE({self.result}, {GROUP + WARP})"] * (variant.team > 1)
        lines += [
            f"const i32 owner = thread % {owners}, warp = thread / {owners}, member = owner % {variant.team};",
            f"const u32 item = first + group * {owners // variant.team} + owner / {variant.team};",
            *self._locate(f"min(item, (u32)R[{record.ITEMS}] - 1)", exists=True),
            "const i32 end = L - R;",
        ]
        lines += [f"GLOBAL char *const origin{operand} = p{operand};" for operand in moving]
        lines += [f"{self.result} total{part} = ((GLOBAL {self.result} *)p0)[{part}];" for part in parts]
        size = 1 + 2 * len(self.family.slots)
        for loop in loops:
            lines.append(f"const i32 n{loop} = L[{loop * size}];")
            lines += [f"const i64 s{loop}_{at} = WIDE(end + {loop * size + 1 + 2 * at});" for at in moving]
        term = [f"p{at} = origin{at}{''.join(f' + i{loop} * s{loop}_{at}' for loop in loops)};" for at in moving]
        reads = {read: self._load(read, 0, 0) for read in self.dtypes} | self._addresses(0, 0)
        statements, values = evaluate(self.family.expression, reads, "v")
        term += statements
        lines += [f"for (i32 i{loop} = 0; i{loop} < n{loop}; ++i{loop}) {{" for loop in loops[:-1]]
        if not loops:
            lines += [*term, *[self._combine(f"total{part}", values[part]) for part in parts]]
        elif variant.accumulators == 1:
            lines += self._run([[f"total{part}" for part in parts]], term, values)
        else:
            lines += self._run_through_accumulators(term, values)
        lines += ["}"] * len(loops[:-1])
        stores = self._store([f"total{part}" for part in parts], 0, 0)
        return [*lines, "if (item < stop && !warp && !member) {", *stores, "}", "}"]

    def _run_through_accumulators(self, term: list[str], values: list[str]) -> list[str]:
        """Accumulator `member + k * team` is a thread's `held<k>`. The first member ends with the combined run."""
        team, parts = self.variant.team, range(self.lanes)
        held = [[f"held{k}_{part}" for part in parts] for k in range(self.variant.accumulators // team)]
        lines = [f"{self.result} {name} = {self._identity()};" for names in held for name in names]
        lines += self._run(held, term, values)
        while half := len(held) // 2:
            pairs = zip(itertools.chain(*held[:half]), itertools.chain(*held[half:]))
            lines += itertools.starmap(self._combine, pairs)
            held = held[:half]
        lines += [f"for (i32 distance = {team // 2}; distance; distance /= 2) {{", f"{self.result} other;"]
        for name in held[0]:
            lines += [f"SHUFFLE_DOWN(other, {name}, distance);", self._combine(name, "other")]
        return [*lines, "}", *[self._combine(f"total{part}", held[0][part]) for part in parts]]

    def _run(self, held: list[list[str]], term: list[str], values: list[str]) -> list[str]:
        """The last reducing loop, into `held`. One step gives each accumulator a term, and warps take steps by turns.

        A step past the end, or a term that a step which was moved back has again, counts as the identity. That changes
        no bit, since a sum starts from +0 and so is never -0.
        """
        variant, loop = self.variant, self.variant.axes - 1
        count, steps = variant.accumulators, variant.warps * variant.repeats
        names = list(itertools.chain(*held))

        def staged(name: str, step: str) -> str:
            return f"staged[({names.index(name) * steps} + {step}) * {GROUP // variant.warps} + owner]"

        lines = [f"for (i32 done = 0; done < n{loop}; done += {count * steps}) {{", "#pragma unroll"]
        lines += [f"for (i32 turn = 0; turn < {variant.repeats}; ++turn) {{"]
        lines += [f"const i32 step = turn * {variant.warps} + warp, from = done + step * {count};"]
        for k, own in enumerate(held):
            lines += ["{", f"const i32 i{loop} = min(from, n{loop} - {count}) + member + {k * variant.team};", *term]
            for part, (name, value) in enumerate(zip(own, values)):
                lines.append(f"const {self.result} term{part} = i{loop} >= from ? {value} : {self._identity()};")
                is_staged = variant.warps > 1
                lines.append(
                    f"{staged(name, 'step')} = term{part};" if is_staged else self._combine(name, f"term{part}")
                )
            lines.append("}")
        lines.append("}")
        if variant.warps > 1:
            lines += ["BARRIER;", "if (!warp) {", f"for (i32 step = 0; step < {steps}; ++step) {{"]
            lines += [*[self._combine(name, staged(name, "step")) for name in names], "}", "}", "BARRIER;"]
        return [*lines, "}"]

    def _identity(self) -> str:
        dtype = self.family.expression[-1].dtype
        bits = int(identity_of(self.variant.reduce, dtype).view(f"u{dtype.itemsize}"))
        return c_expression(Step("literal", dtype, (bits,)), (), [])

    def _combine(self, total: str, term: str) -> str:
        last = self.family.expression[-1]
        step = Step(COMBINERS[self.variant.reduce], last.dtype, (0, 0))
        return f"{total} = {c_expression(step, (last,), [total, term])};"

    def _scan(self) -> list[str]:
        """One total's terms, in order. `L` stops after the record's loops."""
        kinds = {read: c_type(self.dtypes[read]) for read in self.variant.totals}
        moving = [operand for operand, walker in enumerate(self.family.walkers) if walker is not None]
        lines = [*self._locate(f"first + group * {GROUP} + thread"), "const i32 end = L - R;"]
        lines += [f"const i64 s{at} = WIDE(end + {4 + 2 * at});" for at in moving]
        lines += [f"{kind} total{read} = {self._load(read, 0, 0)};" for read, kind in kinds.items()]
        reads = {read: f"total{read}" if read in kinds else self._load(read, 0, 0) for read in self.dtypes}
        statements, values = evaluate(self.family.expression, reads | self._addresses(0, 0), "v")
        lines += ["for (i64 left = WIDE(end); left; --left) {", *statements, *self._store(values[len(kinds) :], 0, 0)]
        lines += [f"total{read} = {value};" for read, value in zip(kinds, values)]
        lines += [*[f"p{at} += s{at};" for at in moving], "}", "if (WIDE(end + 2)) {"]
        lines += [f"*(GLOBAL {kind} *)(p{read + 1} + WIDE(end + 2)) = total{read};" for read, kind in kinds.items()]
        return [*lines, "}", "}"]

    def _gather(self) -> list[str]:
        """One cell's terms, in the plan's order. Its bin lists the patches that may cover it.

        After the reads come the operands: the fill, the identity, the bins' table, then each merged coordinate.
        A patch is a start, a count and a step for each axis, then an offset and a stride on each axis for each read.
        """
        axes, count = range(self.variant.axes), len(self.dtypes)
        fill, identity, bins = (f"p{count + 1 + position}" for position in range(3))
        running = [read for read in self.dtypes if self.family.slots[read + 1] == self.family.slots[0]]
        terms = [read for read in sorted(self.dtypes) if read not in running]
        lines = [
            *self._locate(f"first + group * {GROUP} + thread"),
            f"GLOBAL const i64 *B = (GLOBAL const i64 *)({bins});",
            "i64 bin = 0;",
        ]
        for axis in axes:
            lines.append(f"const i64 cell{axis} = p{count + 4 + axis} - {bins};")
            lines.append(f"bin = bin * B[{2 * axis}] + (cell{axis} >> B[{2 * axis + 1}]);")
        lanes = range(self.lanes)
        lines += [f"{self.result} total{lane} = ((GLOBAL const {self.result} *){identity})[{lane}];" for lane in lanes]
        size, edges = 3 * len(axes) + len(terms) * (len(axes) + 1), 2 * len(axes)
        lines += [
            "bool covered = false;",
            f"GLOBAL const i64 *end = B + B[{edges + 1} + bin];",
            f"for (GLOBAL const i64 *P = B + B[{edges} + bin]; P != end; P += {size}) {{",
        ]
        for axis in axes:
            start, extent, step = (f"P[{3 * axis + field}]" for field in range(3))
            lines += [
                f"u32 term{axis} = cell{axis} - {start};",
                f"if ({step} != 1) {{",
                f"if (cell{axis} < {start} || term{axis} % (u32){step}) continue;",
                f"term{axis} /= (u32){step};",
                "}",
                f"if (term{axis} >= (u32){extent}) continue;",
            ]
        values = {read: f"total{lane}" for lane, read in enumerate(sorted(running))}
        for read, at in zip(terms, itertools.count(3 * len(axes), len(axes) + 1)):
            offset = " + ".join([f"P[{at}]", *[f"term{axis} * P[{at + 1 + axis}]" for axis in axes]])
            values[read] = f"*(GLOBAL const {c_type(self.dtypes[read])} *)(p{read + 1} + ({offset}))"
        statements, results = evaluate(self.family.expression, values, "v")
        lines += [*statements, *[f"total{lane} = {name};" for lane, name in enumerate(results)], "covered = true;", "}"]
        chosen = [f"covered ? total{lane} : ((GLOBAL const {self.result} *){fill})[{lane}]" for lane in lanes]
        return [*lines, *self._store(chosen, 0, 0), "}"]
