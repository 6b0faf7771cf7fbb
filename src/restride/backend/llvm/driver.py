"""The native code that is the same for every plan: the walk over a table's tasks, and the hand-over to helpers."""

from restride.backend.llvm import records, staging
from restride.backend.llvm.ir import WORD, Function, module
from restride.backend.llvm.target import LINE, Target

# A table begins with its number of chunks, and then has one of these records for each task.
#
# Consecutive tasks that touch the same cache lines are bundled, and advance together in *rounds*: each round does the
# same share of every task's blocks. A *chunk* is the run of rounds that a thread claims at once. The first four words
# are set only in a bundle's first task: the chunks of the table up to this bundle's end, its rounds, the rounds in one
# chunk, and its number of tasks. The others are each task's own: its number of blocks, where its calls begin and end,
# and the number and the place of its block loops.
CHUNKS_END, ROUNDS, CHUNK_ROUNDS, BUNDLED, BLOCKS, CALLS, CALLS_END, RANK, LOOPS, TASK_SIZE = range(10)
# A block loop. The last block is moved back to start at `LAST_START`, so all blocks have one size.
COUNT, STEP, LAST_START, LOOP_SIZE = range(4)

# The mailbox through which a caller hands work to helper threads: whether a caller holds it, how many more helpers it
# wants, how many are at work, the work itself, how many helpers are awake, and the function that yields a core.
OWNED, WANTED, ACTIVE, TABLE, ARRAYS, COUNTER, SPINNING, YIELD, MAILBOX_SIZE = range(9)

# The same for a team of OpenMP's: the work, a scratch for each member, and how many members and chunks are taken.
_TABLE, _ARRAYS, _SCRATCHES, _MEMBERS, _JOINED, _CHUNKS = range(6)

_TUPLE_ITEMS = tuple.__basicsize__
_IDLE_SPINS = 1600  # each yields the processor; about 1 ms in all, which outlasts the Python between two passes


def driver_source(target: Target) -> str:
    return module(_work(target), _blocks(), _alone(), _together(), _serve(), _member(), _in_team(), staging.flush())


def _work(target: Target) -> Function:
    """Claim chunks until none is left. Their numbers only rise, so the search for a chunk's bundle only goes on."""
    code = Function("work", "ptr %table, ptr %tuple, ptr %counter, ptr %memory", hot=False)
    scratch = staging.block_address(code, "%memory")
    bundle, passed = code.variable(code.word_at("%table", 1), "ptr"), code.variable(0)
    with code.forever() as finished:
        chunk = code.let("atomicrmw add ptr %counter, i64 1 monotonic")
        code.jump_if(code.test("sge", chunk, code.word("%table")), finished)
        with code.forever() as found:
            end = code.word(bundle.get(), CHUNKS_END)
            code.jump_if(code.test("slt", chunk, end), found)
            passed.set(end)
            bundle.advance(WORD * TASK_SIZE)
        rounds, per_chunk, members = (code.word(bundle.get(), field) for field in (ROUNDS, CHUNK_ROUNDS, BUNDLED))
        first = code.op("mul", code.op("sub", chunk, passed.get()), per_chunk)
        with code.loop(first, code.op("add", first, per_chunk)) as turn, code.loop(0, members) as member:
            task = code.word_at(bundle.get(), code.op("mul", member, TASK_SIZE))
            edges = [_blocks_before(code, task, at, rounds) for at in (turn, code.op("add", turn, 1))]
            _run_blocks(code, task, scratch, *edges)
    if target.is_x86:  # streaming stores are ordered by nothing else
        code.call("void", "llvm.x86.sse.sfence")
    code.do("ret void")
    return code


def _blocks_before(code: Function, task: str, turn: str, rounds: str) -> str:
    """How many of a task's blocks come before a round.

    Rounds shrink toward the end, so that threads begin far apart and finish together: the blocks that are left fall
    with the square of the rounds that are left.
    """
    blocks = left = code.word(task, BLOCKS)
    for _ in range(2):
        left = code.op("udiv", code.op("mul", left, code.op("sub", rounds, turn)), rounds)
    return code.op("sub", blocks, left)


def _run_blocks(code: Function, task: str, scratch: str, first: str, stop: str) -> None:
    place, rest = code.allocate(f"[{records.STARTS + records.MAX_LOOPS} x i64]"), code.variable(first)
    loops = code.word_at("%table", code.word(task, LOOPS))
    with code.loop(0, code.word(task, RANK)) as level:
        number, loop = rest.get(), code.word_at(loops, code.op("mul", level, LOOP_SIZE))
        start = code.op("mul", code.op("urem", number, code.word(loop, COUNT)), code.word(loop, STEP))
        code.set_word(code.word_at(place, records.STARTS), level, code.op("smin", start, code.word(loop, LAST_START)))
        rest.set(code.op("udiv", number, code.word(loop, COUNT)))
    arrays, count = code.offset("%tuple", _TUPLE_ITEMS), code.op("sub", stop, first)
    code.do(f"call void @blocks(ptr %table, ptr {task}, ptr {place}, ptr {arrays}, ptr {scratch}, i64 {count})")


def _blocks() -> Function:
    """Make a task's calls for `count` blocks, from the one at `place`.

    `IS_FOLLOWED` tells a flush that this thread does the adjoining block next, so a partial line can wait for it.
    """
    code = Function("blocks", "ptr %table, ptr %task, ptr %place, ptr %arrays, ptr %scratch, i64 %count")
    calls, calls_end, loops = (code.word_at("%table", code.word("%task", field)) for field in (CALLS, CALLS_END, LOOPS))
    starts = code.word_at("%place", records.STARTS)
    code.set_word("%place", records.IS_FOLLOWED, 0)
    with code.loop(0, "%count") as done:
        code.set_word("%place", records.FOLLOWS, code.word("%place", records.IS_FOLLOWED))
        code.set_word("%place", records.IS_FOLLOWED, 0)
        with code.when(code.test("slt", code.op("add", done, 1), "%count")):
            end = code.op("add", code.word(starts), code.word(loops, STEP))
            abuts = code.test("sle", end, code.word(loops, LAST_START))
            code.set_word("%place", records.IS_FOLLOWED, code.select(abuts, 1, 0))
        records.make_calls(code, calls, calls_end, "%arrays")
        _count_up(code, starts, loops, code.word("%task", RANK))
    code.do("ret void")
    return code


def _count_up(code: Function, starts: str, loops: str, rank: str) -> None:
    done = code.new_label()
    with code.loop(0, rank) as level:
        start, loop = code.word(starts, level), code.word_at(loops, code.op("mul", level, LOOP_SIZE))
        following = code.op("smin", code.op("add", start, code.word(loop, STEP)), code.word(loop, LAST_START))
        fits = code.test("slt", start, following)
        code.set_word(starts, level, code.select(fits, following, 0))
        code.jump_if(fits, done)
    code.enter(done)


def _alone() -> Function:
    code = Function("alone", "ptr %table, ptr %tuple, ptr %memory", hot=False)
    code.do(f"call void @work(ptr %table, ptr %tuple, ptr {code.variable(0).slot}, ptr %memory)")
    code.do("ret void")
    return code


def _atomic_load(code: Function, field: int) -> str:
    return code.let(f"load atomic i64, ptr {code.word_at('%mailbox', field)} seq_cst, align 8")


def _atomic(code: Function, operation: str, field: int, value: str | int) -> str:
    return code.let(f"atomicrmw {operation} ptr {code.word_at('%mailbox', field)}, i64 {value} seq_cst")


def _yield(code: Function) -> None:
    code.do(f"call i32 {code.word('%mailbox', YIELD, 'ptr')}()")


def _together() -> Function:
    """Ask for helpers, work, and return once every helper has finished. If another caller has the helpers, work alone.

    All of it is one native call, so no exception can free the arrays while another thread writes to them.
    """
    code = Function("together", "ptr %mailbox, ptr %table, ptr %tuple, ptr %memory, i64 %wanted", hot=False)
    counter = code.allocate(f"[{LINE} x i8]", LINE)
    code.do(f"store i64 0, ptr {counter}")
    owner = code.test("eq", _atomic(code, "xchg", OWNED, 1), 0)
    with code.when(owner):
        for field, value in ((TABLE, "%table"), (ARRAYS, "%tuple"), (COUNTER, counter)):
            code.set_word("%mailbox", field, value, "ptr")
        _atomic(code, "xchg", WANTED, "%wanted")
    code.do(f"call void @work(ptr %table, ptr %tuple, ptr {counter}, ptr %memory)")
    with code.when(owner):
        _atomic(code, "xchg", WANTED, 0)
        with code.forever() as alone:
            code.jump_if(code.test("eq", _atomic_load(code, ACTIVE), 0), alone)
            _yield(code)
        _atomic(code, "xchg", OWNED, 0)
    code.do("ret void")
    return code


def _serve() -> Function:
    """A helper's loop: join each caller that wants help, and return after a short while without one."""
    code = Function("serve", "ptr %mailbox, ptr %memory", hot=False)
    _atomic(code, "add", SPINNING, 1)
    idle = code.variable(0)
    with code.forever() as idle_too_long:
        wanted = _atomic_load(code, WANTED)
        with code.when(code.test("sgt", wanted, 0)):
            # Count as active first, so that the caller waits for every helper that may still join.
            _atomic(code, "add", ACTIVE, 1)
            fewer = code.op("sub", wanted, 1)
            swap = code.let(
                f"cmpxchg ptr {code.word_at('%mailbox', WANTED)}, i64 {wanted}, i64 {fewer} seq_cst seq_cst"
            )
            with code.when(code.let(f"extractvalue {{ i64, i1 }} {swap}, 1")):
                table, arrays, counter = (code.word("%mailbox", field, "ptr") for field in (TABLE, ARRAYS, COUNTER))
                code.do(f"call void @work(ptr {table}, ptr {arrays}, ptr {counter}, ptr %memory)")
                idle.set(0)
            _atomic(code, "sub", ACTIVE, 1)
        idle.advance(1)
        code.jump_if(code.test("sgt", idle.get(), _IDLE_SPINS), idle_too_long)
        _yield(code)
    _atomic(code, "sub", SPINNING, 1)
    code.do("ret void")
    return code


def _member() -> Function:
    """What each thread of an OpenMP team does. Those that come too late for a scratch have nothing to do."""
    code = Function("member", "ptr %job", hot=False)
    number = code.let(f"atomicrmw add ptr {code.word_at('%job', _JOINED)}, i64 1 monotonic")
    with code.when(code.test("slt", number, code.word("%job", _MEMBERS))):
        table, arrays, scratches = (code.word("%job", field, "ptr") for field in (_TABLE, _ARRAYS, _SCRATCHES))
        counter, scratch = code.word_at("%job", _CHUNKS), code.word(scratches, number, "ptr")
        code.do(f"call void @work(ptr {table}, ptr {arrays}, ptr {counter}, ptr {scratch})")
    code.do("ret void")
    return code


def _in_team() -> Function:
    """`%parallel` is `GOMP_parallel`. It keeps its team's size, since another would end or start threads."""
    code = Function("in_team", "ptr %parallel, ptr %table, ptr %tuple, ptr %scratches, i64 %members", hot=False)
    job = code.allocate(f"[{LINE} x i8]", LINE)
    for field, value in ((_TABLE, "%table"), (_ARRAYS, "%tuple"), (_SCRATCHES, "%scratches")):
        code.set_word(job, field, value, "ptr")
    for field, number in ((_MEMBERS, "%members"), (_JOINED, "0"), (_CHUNKS, "0")):
        code.set_word(job, field, number)
    code.do(f"call void %parallel(ptr @member, ptr {job}, i32 0, i32 0)")
    code.do("ret void")
    return code
