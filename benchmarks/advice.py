"""Whether the top suggestion of `python -m restride profile` delivers: `python -m benchmarks.advice`.

Each script runs under that command, plain, and with `@restride.fuse` on the suggested function.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import race

SCRIPTS = {path.stem: path for path in sorted(Path(__file__).with_name("whole_scripts").glob("*.py"))}
TOP_ROW = re.compile(r"^(\S+) +([\d.,]+) (m?s) .*:(\d+)$", re.MULTILINE)


def run(*arguments):
    start, environment = time.perf_counter(), os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True, env=environment)
    return time.perf_counter() - start, done


def with_decorator(path, line):
    lines = path.read_text().splitlines()
    lines.insert(line - 1, re.match(" *", lines[line - 1])[0] + "@__import__('restride').fuse")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[*SCRIPTS], choices=[*SCRIPTS])
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    race.print_row("script", "plain, s", "profiled, s", "suggestion", "expected, s", "saved, s", "ratio", header=True)
    for name in options.only:
        path = SCRIPTS[name]
        (profiling, profiled), (plain, done) = run("-m", "restride", "profile", path), run(path)
        assert profiled.stdout == done.stdout, name
        if (top := TOP_ROW.search(profiled.stderr)) is None:
            race.print_row(name, plain, profiling, "none", "", "", "")
            continue
        expected = float(top[2].replace(",", "")) / (1000 if top[3] == "ms" else 1)
        with tempfile.TemporaryDirectory() as folder:
            (fused := Path(folder, path.name)).write_text(with_decorator(path, int(top[4])))
            saved = statistics.median([(run(path)[0] if at else plain) - run(fused)[0] for at in range(options.rounds)])
        race.print_row(name, plain, profiling, top[1], expected, saved, saved / expected)


if __name__ == "__main__":
    main()
