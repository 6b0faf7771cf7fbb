"""From what the probes have measured to a list of functions, by the time that `fuse` would save."""

from __future__ import annotations

import math
import os
import statistics
from collections.abc import Sequence

from restride._support.tables import Table, duration
from restride.advice.probes import Probe
from restride.advice.rehearsal import Chain, Runs

_LOADING_SECONDS = 0.1  # of the compiler, once in a process
_RUNS_BEFORE_KERNEL, _RUNS_BEFORE_SYMBOLIC_KERNEL, _FEW_SIZES = 2, 16, 4
_WAIT_PER_COMPILE = 1.5  # calls go on without a kernel for this many times its compile
_LEAST_SHARE_OF_OWN, _LEAST_SHARE_OF_RUN, _LEAST_SECONDS = 0.1, 0.01, 0.02
_MOSTLY, _NEARLY_ALL = 0.8, 0.95
_MOST_ROWS = 15


def _chain_saving(chain: Chain, runs: Runs, scale: float) -> float:
    """`runs` are those of the samples, and all calls have `scale` times as many."""
    if not chain.rates:
        return 0.0
    waited = _RUNS_BEFORE_KERNEL if len(chain.sizes) <= _FEW_SIZES else _RUNS_BEFORE_SYMBOLIC_KERNEL
    plain_share = 0.0 if chain.is_compiled_at_once else waited / (runs.count * scale)
    gain = (runs.seconds - runs.work * statistics.mean(chain.rates)) * runs.weight * scale
    return max(gain * (1 - plain_share) - _WAIT_PER_COMPILE * chain.compile_seconds, 0.0) if plain_share < 1 else 0.0


def _sampled_saving(probe: Probe) -> float:
    """The first calls, which warm its libraries up, are left out."""
    samples = probe.samples[(len(probe.samples) + 1) // 3 :]
    sampled = sum(sample.seconds for sample in samples)
    if not sampled:
        return 0.0
    scale, totals = probe.seconds / sampled, dict[object, Runs]()
    for name, runs in [item for sample in samples for item in sample.runs.items()]:
        known = totals.get(name, Runs())
        totals[name] = Runs(known.count + runs.count, known.seconds + runs.seconds, known.work + runs.work, runs.weight)
    saving = sum(_chain_saving(probe.chains[name], runs, scale) for name, runs in totals.items())
    return max(saving - scale * sum(sample.overhead for sample in samples), 0.0)


class _Savings:
    """A function saves at least its share of what those that it calls would."""

    def __init__(self) -> None:
        self._known: dict[Probe, float] = {}

    def of(self, probe: Probe) -> float:
        if probe not in self._known:
            self._known[probe] = 0.0  # where functions call each other in a circle
            sampled, parts = _sampled_saving(probe), sum(self.through(probe, callee) for callee in [*probe.callees])
            self._known[probe] = max(sampled, parts) if len(probe.samples) > 1 else sampled + parts
        return self._known[probe]

    def through(self, probe: Probe, callee: Probe) -> float:
        return self.of(callee) * probe.callees[callee] / callee.calls


def ranking(probes: Sequence[Probe], run_seconds: float) -> list[tuple[Probe, float]]:
    """A function that mostly calls others of the list, as `main` does, is left out."""
    savings, least = _Savings(), max(_LEAST_SECONDS, _LEAST_SHARE_OF_RUN * run_seconds)
    net = {probe: savings.of(probe) - _LOADING_SECONDS for probe in probes}
    found = {probe for probe in probes if net[probe] >= max(least, _LEAST_SHARE_OF_OWN * probe.seconds)}

    def is_only_a_caller(probe: Probe) -> bool:
        parts = [savings.through(probe, callee) for callee in found.intersection(probe.callees)]
        if probe.calls == 1:
            return sum(parts) > _MOSTLY * savings.of(probe)
        return max(parts, default=0.0) > _NEARLY_ALL * savings.of(probe)

    kept = [(probe, net[probe]) for probe in probes if probe in found and not is_only_a_caller(probe)]
    return sorted(kept, key=lambda pair: -pair[1])[:_MOST_ROWS]


def advice(probes: Sequence[Probe], run_seconds: float, folder: str) -> str:
    """Files within the `folder` are named from there."""
    ranked = ranking(probes, run_seconds)
    if not ranked:
        reason = "in any function of this script" if any(probe.calls for probe in probes) else "here"
        lines = [f"restride: no saving is expected from fuse {reason}, which ran for {duration(run_seconds)}."]
        if not any(probe.calls for probe in probes):
            lines.append("It called no unfused function of its own. Put its array work into one, and try again.")
        return "\n".join(lines)
    rows = [
        [
            probe.name,
            duration(saving),
            duration(probe.seconds),
            f"{probe.calls:,}",
            f"{math.floor(100 * min(saving / run_seconds, 1))}%",
            f"{probe.filename.removeprefix(folder + os.sep)}:{probe.line}",
        ]
        for probe, saving in ranked
    ]
    table = Table(["function", "would save", "of its", "calls", "of the run", "line"], rows, range(1, 5))
    return f"restride: where fuse is expected to help, in a run of {duration(run_seconds)}\n\n{table.text()}"
