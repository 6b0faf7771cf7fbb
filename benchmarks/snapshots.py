"""Compare the plans and generated code of two commits: `python -m benchmarks.snapshots OLD [NEW]`.

Without NEW, the working tree is compared. A change that should alter no plan and no kernel can show that it did not.
Each commit is recorded by its own copy of this file, and a record is kept in `build/snapshots`.
"""

import argparse
import difflib
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

ROOT = Path(__file__).parents[1]
CHAINS = 300
PARTS = ("plan", "llvm", "gpu")


def cases():
    """The name, function and input of each benchmark job and of each seeded chain."""
    import chains

    from benchmarks import jobs, libraries

    for suite in (jobs.standard, jobs.gradient, jobs.awkward, jobs.cached):
        for job in suite():
            yield f"{suite.__name__} {job.name}", job.build(libraries.Restride()), np.empty(job.shape, job.dtype)
    for seed in range(CHAINS):
        chain = chains.random_chain(random.Random(seed))
        yield f"chain {seed}", chain.apply, chain.input


def plan_text(plan):
    """Buffers, and each box with its expression. Written out, so that a new field with no use changes nothing."""
    lines = [f"{b.role} {b.dtype}{list(b.shape)} strides {b.strides}" for b in plan.buffers]
    for stage in plan.stages:
        lines.append(f"{type(stage).__name__} into {stage.buffer}")
        for box in stage.boxes:
            lines.append(f"  box {box.extents}")
            lines += [f"    {a.buffer} + {a.offset} by {a.strides} {a.lookups or ''}" for a in box.accesses]
            lines += [f"    {step.op} {step.dtype} {step.args}" for step in box.expression]
    return "\n".join(lines)


def generated_code(plan):
    """The LLVM IR and the GPU source of a plan's stages, for aligned buffers. Nothing is compiled or run."""
    from restride.backend import llvm
    from restride.backend.gpu import runner
    from restride.backend.llvm import table

    kernels, launcher, device = [], mock.Mock(native_half=True, most_buffers=lambda _: 511), mock.Mock()
    arrays = tuple(mock.Mock(offset=0, device=device) for _ in plan.buffers)
    starts = [np.zeros(buffer.shape, np.int64) for buffer in sorted(plan.with_role("table"), key=lambda b: b.origin)]
    with (
        mock.patch.object(table, "Code", lambda source, *_: kernels.append(source) or mock.Mock(addresses=[0])),
        mock.patch.object(table.Table, "run"),
        mock.patch.object(llvm.pool, "run_alone"),
        mock.patch.object(llvm, "address_of", lambda _: 0),
    ):
        table._kernels.clear()
        for stage in plan.stages:
            if getattr(stage, "table", None) is None:
                llvm.prepare(plan, stage, None, 2)(arrays, starts)
                runner.StageOnDevice(launcher, plan, stage)(arrays, starts)
    return "\n".join(kernels), "\n".join(call.args[0] for call in launcher.compile.call_args_list)


def record(path):
    import restride as rs

    found = {}
    for name, function, x in cases():
        with rs.config(backend="numpy"):
            plan = function(rs.lazy(x)).explain()._plan
        found[name] = dict(zip(PARTS, (plan_text(plan), *generated_code(plan))))
    path.write_text(json.dumps(found))


def snapshot(commit):
    """The record of a commit, or of the working tree for None."""
    name = subprocess.check_output(["git", "rev-parse", commit], cwd=ROOT, text=True).strip() if commit else "tree"
    path = ROOT / "build" / "snapshots" / f"{name}.json"
    if commit is None or not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as copy:
            if commit:
                archive = subprocess.check_output(["git", "archive", name], cwd=ROOT)
                subprocess.run(["tar", "-x", "-C", copy], input=archive, check=True)
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(["src", "tests/support", "tests"])}
            command = [sys.executable, "-m", "benchmarks.snapshots", "--record", path]
            subprocess.run(command, cwd=copy if commit else ROOT, env=environment, check=True)
    return json.loads(path.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", nargs="?", default="HEAD")
    parser.add_argument("new", nargs="?")
    parser.add_argument("--show", nargs="*", default=[], help="names of cases whose differences to print")
    parser.add_argument("--record", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.record:
        return record(options.record)
    old, new = snapshot(options.old), snapshot(options.new)
    shared = [name for name in old if name in new]
    changed = {name: parts for name in shared if (parts := [p for p in PARTS if old[name][p] != new[name][p]])}
    for name, parts in changed.items():
        print(f"{name}: {', '.join(parts)}")
        for part in parts if name in options.show else ():
            print(*difflib.unified_diff(old[name][part].splitlines(), new[name][part].splitlines()), sep="\n")
    print(f"{len(shared) - len(changed)} the same, {len(changed)} changed")
    return int(bool(changed))


if __name__ == "__main__":
    sys.exit(main())
