"""The jobs beside their peers, as multiples of a copy's time: `python -m benchmarks.speed`."""

import argparse
import functools
import json
import statistics
import tracemalloc
from pathlib import Path

import numpy as np

import restride as rs
from benchmarks import jobs, libraries, race

SUITES = {"standard": jobs.standard, "gradient": jobs.gradient, "awkward": jobs.awkward, "cached": jobs.cached}
PEERS = {
    "llvm": ["NumPy", "PyTorch", "JAX", "torch.compile", "ONNX Runtime"],
    "numpy": ["NumPy"],
    "opencl": ["NumPy"],
    "cuda": ["PyTorch", "torch.compile", "CuPy"],
}


def peer(name, job, x, on_gpu):
    """A call that does the job, or None where the peer cannot."""
    if name in ("PyTorch", "torch.compile"):
        lib = libraries.Torch("cuda" if on_gpu else "cpu")
        function = job.build(lib)
        if name == "torch.compile":
            # On a CPU it turns the sums' loops into a thousand copies' time, and 125 windows take minutes to compile.
            if job.sums and (not on_gpu or job.name == "stitch_3d"):
                return None
            lib.xp.compiler.reset()
            function = lib.xp.compile(function, dynamic=False)
        return functools.partial(function, lib.array(x))
    if name == "JAX":
        lib = libraries.Jax()
        function, given = lib.jax.jit(job.build(lib)), lib.array(x)
        return None if job.name == "stitch_3d" else lambda: function(given).block_until_ready()
    if name == "ONNX Runtime":
        return None if job.sums and x.dtype.kind != "f" else onnx_runtime(job, x)  # its Col2Im takes only floats
    lib = libraries.NumPy(__import__("cupy") if on_gpu else np)
    return functools.partial(job.build(lib), lib.array(x))


def onnx_runtime(job, x):
    import onnxruntime

    import restride.onnx

    model = restride.onnx.export(job.build(libraries.Restride())(rs.input(x.shape, x.dtype, name="x")))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = race.THREADS
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return lambda: session.run(None, {"x": x})[0]


def device_seconds(call):
    """Timed with device events, behind enough queued work that the host's launch time stays out."""
    import torch

    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(3):
        call()
    start.record()
    for _ in range(5):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 5000


def check(name, result, expected, job):
    """Sums may round differently, and a compiler may divide by a reciprocal. All else is exact."""
    loose = job.sums or (job.name == "letterbox" and name != "restride")
    if type(expected) is np.ndarray:
        result = np.asarray(result)
        same = np.allclose(result, expected, 1e-5, 1e-5) if loose else np.array_equal(result, expected)
    else:
        result = __import__("torch").as_tensor(result)
        same = result.allclose(expected, 1e-5, 1e-5) if loose or job.name == "letterbox" else result.equal(expected)
    assert same and result.shape == expected.shape, f"{name} gives a wrong result on {job.name}"


def check_is_new(result, given):
    """A view would take no time."""
    if type(given) is np.ndarray:
        assert result.flags.c_contiguous and not np.may_share_memory(result, given)
    else:
        assert result.is_contiguous() and result.untyped_storage().data_ptr() != given.untyped_storage().data_ptr()


def bytes_beyond_result(call):
    call()
    tracemalloc.start()
    size = call().nbytes
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak - size


def measure(job, backend, peers, rounds):
    x, on_gpu = job.input(), backend == "cuda"
    fused = rs.fuse(job.build(libraries.Restride()), views=False, semantics="numpy")
    given = libraries.Torch("cuda").array(x) if on_gpu else x
    calls = {"restride": functools.partial(fused, given)} | {name: peer(name, job, x, on_gpu) for name in peers}
    calls = {name: call for name, call in calls.items() if call}
    expected = peer("PyTorch" if on_gpu else "NumPy", job, x, on_gpu)()
    for name, call in calls.items():
        check(name, call(), expected, job)
    race.warm_up(calls["restride"], 0.3)
    check_is_new(calls["restride"](), given)
    check("restride", calls["restride"](), expected, job)  # the first call may have run plain
    tensor = job.build(libraries.Restride())(rs.lazy(given))
    plan = tensor.explain()
    traffic = plan.bytes_read + plan.bytes_written
    if on_gpu:
        source, dest = (given.new_ones(traffic // 2 // given.itemsize) for _ in range(2))
        ratios, seconds = race.race(calls, lambda: dest.copy_(source), rounds, device_seconds)
    else:
        ratios, seconds = race.race(calls, race.memcpy(traffic), rounds)
    # Of a fused call, tracemalloc would also count the intermediates, which never get pages.
    beyond = max(bytes_beyond_result(tensor.compute), plan.scratch_bytes)
    return {"ratios": ratios, "seconds": seconds, "passes": plan.passes, "beyond": beyond, "traffic": traffic}


def report(suite, backend, peers, rounds):
    race.print_row("job", "MB", "copy, ms", "restride", *peers, "best peer / restride", header=True)
    results, leads = {}, []
    for job in suite:
        results[job.name] = result = measure(job, backend, peers, rounds)
        ratios = result["ratios"]
        leads.append(min((ratios[name] for name in peers if name in ratios), default=np.nan) / ratios["restride"])
        cells = [ratios.get(name, "") for name in ("restride", *peers)]
        race.print_row(job.name, round(result["traffic"] / 1e6), result["seconds"] * 1e3, *cells, leads[-1])
    columns = [[r["ratios"][name] for r in results.values() if name in r["ratios"]] for name in ("restride", *peers)]
    means = [statistics.geometric_mean(column) if column else "" for column in (*columns, leads)]
    race.print_row("geometric mean", "", "", *means)
    passes, beyond = (max(result[key] for result in results.values()) for key in ("passes", "beyond"))
    print(f"\nAt most {passes} pass(es), and {beyond / 1e6:.2f} MB beyond the result.\n")
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=PEERS, default="llvm")
    parser.add_argument("--suite", nargs="+", choices=SUITES, default=["standard", "gradient"])
    parser.add_argument("--only", nargs="+", help="names of jobs")
    parser.add_argument(
        "--peers", nargs="*", choices=sorted(set().union(*PEERS.values())), help="fewer than the backend's usual peers"
    )
    parser.add_argument("--times", type=float, help="scales the standard jobs; by default 1, or 16 on a GPU")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--default-allocator", action="store_true")
    parser.add_argument("--json", type=Path, help="where to save the figures, for benchmarks.plot")
    options = parser.parse_args()
    if not options.default_allocator:
        race.reuse_memory()
    times, results = options.times or (16 if options.backend == "cuda" else 1), {}
    peers = PEERS[options.backend] if options.peers is None else options.peers
    with rs.config(backend=options.backend):
        for name in options.suite:
            suite = SUITES[name](times) if name in ("standard", "gradient") else SUITES[name]()
            chosen = [job for job in suite if not options.only or job.name in options.only]
            if chosen:
                results[name] = report(chosen, options.backend, peers, options.rounds)
    if options.json:
        options.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
