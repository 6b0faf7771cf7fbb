"""What a call costs beside its data, and how costs grow: `python -m benchmarks.overheads`."""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit

import numpy as np

import restride as rs
from benchmarks import jobs, libraries, race

_FIRST_CALL = """
import time, numpy as np
{imports}
def chain(xp): return lambda x: xp.pad(x, ((0, 0), (1, 1), (1, 1))).transpose(1, 2, 0)
f, x = {function}, np.ones({shape}, np.float32)
start = time.perf_counter()
np.asarray(f(x))
print(time.perf_counter() - start)
"""

fuse = functools.partial(rs.fuse, views=False)
"""Most jobs end in a view, which would take no time."""


def chain(lib):
    return lambda x: lib.finish(lib.permute(lib.pad(x, ((0, 0), (1, 1), (1, 1))), (1, 2, 0)))


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def in_new_process(script):
    """The median of what a script prints, with bytecode cached as it is in an installed package."""
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
        runs = [float(subprocess.check_output([sys.executable, "-c", script], env=environment)) for _ in range(6)]
    return statistics.median(runs[1:])


def compare(what, unit, ours, peer, theirs):
    scale = {"us": 1e6, "ms": 1e3}[unit]
    race.print_row(what, f"{ours * scale:.3g} {unit}", f"{peer}: {theirs * scale:.3g} {unit}", ours / theirs)


def small_calls():
    x, jax, torch = np.ones((3, 32, 32), np.float32), libraries.Jax(), libraries.Torch()
    jitted, on_jax = jax.jax.jit(chain(jax)), jax.array(x)
    calls = {
        "JAX": lambda: jitted(on_jax).block_until_ready(),
        "PyTorch": functools.partial(chain(torch), torch.array(x)),
    }
    ours = functools.partial(fuse(chain(libraries.Restride())), x)
    race.warm_up(ours, 2)
    ratios, own = race.race(calls, ours, 9)
    best = min(ratios, key=ratios.get)
    compare("a cached call on 3x32x32", "us", own, best, own * ratios[best])


def first_calls():
    for shape in ((3, 32, 32), (3, 1080, 1920)):
        ours, theirs = (
            in_new_process(_FIRST_CALL.format(imports=imports, function=function, shape=shape))
            for imports, function in (
                ("import restride", "restride.fuse(chain(np), views=False)"),
                ("import jax", "jax.jit(chain(jax.numpy))"),
            )
        )
        compare(f"the first call in a process, {'x'.join(map(str, shape))}", "ms", ours, "JAX", theirs)


def new_shapes():
    jax = libraries.Jax()
    for side in (32, 600):
        inputs = [np.ones((3, side + step, side + 3 * step), np.float32) for step in range(16)]
        fused, jitted = fuse(chain(libraries.Restride())), jax.jax.jit(chain(jax))
        ours = [seconds(functools.partial(fused, x)) for x in inputs]
        theirs = [seconds(lambda x=x, jitted=jitted: jitted(x).block_until_ready()) for x in inputs]
        compare(
            f"each new shape, about 3x{side}x{side}", "ms", statistics.median(ours), "JAX", statistics.median(theirs)
        )


def planning_seconds(job, x):
    """On a new tensor, since a fused function would find its earlier plan, and would also copy `x`."""
    return seconds(job.build(libraries.Restride())(rs.lazy(x)).explain)


def growth():
    running, planning = [], []
    for small, large in zip(jobs.standard(1), jobs.standard(10)):
        calls, plans = [], []
        for job in (small, large):
            x = np.ones(job.shape, job.dtype)
            plans.append(min(planning_seconds(job, x) for _ in range(5)))
            calls.append(functools.partial(fuse(job.build(libraries.Restride())), x))
            race.warm_up(calls[-1], 0.3)
        running.append(race.race({"large": calls[1]}, calls[0], 3)[0]["large"])
        planning.append(plans[1] / plans[0])
    for what, ratios in (("time", running), ("planning time", planning)):
        race.print_row(f"ten times the elements: {what}", "", "the 17 jobs", f"{statistics.geometric_mean(ratios):.2f}")


def long_kernels():
    def formula(x):
        return (x * x + 1) / (x + 2)

    def stencil(x):
        return (x[2:, 1:-1] + x[:-2, 1:-1] + x[1:-1, 2:] + x[1:-1, :-2]) / 4

    def compiling_seconds(step, operations):
        tensor = rs.lazy(np.ones((1000, 1000)))
        for _ in range(operations // 4):
            tensor = step(tensor)
        with rs.config(backend="llvm"):
            first, second = (timeit.timeit(tensor.compute, number=1) for _ in range(2))
        return first - second

    compiling_seconds(formula, 4)
    for step in (formula, stencil):
        short, long = (compiling_seconds(step, operations) for operations in (100, 1000))
        what = f"planning and compiling 1,000 operations of a {step.__name__}"
        race.print_row(what, f"{long * 1e3:.0f} ms", f"a tenth of it: {short * 1e3:.0f} ms", long / short)


def long_graphs():
    def steps(count):
        def function(x):
            for step in range(count):
                x = (np.roll(x, 1, 0), x.T, x + 1, np.pad(x, 1)[1:-1, 1:-1])[step % 4]
            return x

        return lambda: fuse(function, strict=True)(np.ones((64, 64), np.float32))

    def joined(count):
        parts = [np.full((number % 5 + 1, 8), number) for number in range(count)]
        return lambda: fuse(np.concatenate, strict=True)(parts)

    for what, make, count in (
        ("a chain of 1,000 operations, strict", steps, 1000),
        ("a join of 10,000 arrays, strict", joined, 10_000),
    ):
        whole, tenth = (min(seconds(make(size)) for _ in range(3)) for size in (count, count // 10))
        compare(what, "ms", whole, "a tenth of it", tenth)


def main():
    race.reuse_memory()
    race.print_row("what", "restride", "beside", "ratio", header=True)
    script = "import time, numpy; start = time.perf_counter(); import restride; print(time.perf_counter() - start)"
    race.print_row("`import restride`, after NumPy", f"{in_new_process(script) * 1e3:.3g} ms", "", "")
    for part in (first_calls, long_kernels, long_graphs, small_calls, new_shapes, growth):
        part()


if __name__ == "__main__":
    main()
