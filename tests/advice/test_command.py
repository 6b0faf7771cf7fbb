"""`python -m restride profile` beside `python` itself."""

import subprocess
import sys
import textwrap

import pytest

from restride.__main__ import main


def run_both(folder, files, *arguments):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))
    commands = [[sys.executable, *way, "script.py", *arguments] for way in ([], ["-m", "restride", "profile"])]
    plain, profiled = (
        subprocess.run(each, cwd=folder, capture_output=True, text=True, input="in") for each in commands
    )
    assert (profiled.returncode, profiled.stdout) == (plain.returncode, plain.stdout)
    assert profiled.stderr.startswith(plain.stderr)
    return plain, profiled.stderr.removeprefix(plain.stderr)


def test_output_keeps_its_bits_and_fused_code_is_reported(tmp_path):
    script = """
        import atexit, copy, dataclasses, functools, inspect, multiprocessing, pickle, sys, warnings, zlib
        import cloudpickle, numpy as np, restride as rs
        from tools.waves import ripple

        @dataclasses.dataclass
        class Grid:
            u: np.ndarray
            def step(self, rate=0.25):
                "One step."
                self.u[1:-1] += rate * np.tanh(self.u[2:] - self.u[:-2])
                self.u = ripple(self.u)
            @classmethod
            def made(cls): return cls(np.linspace(0, 1, 90_000).reshape(300, 300))
            @property
            def total(self): return self.u.sum()
            def __init_subclass__(cls): print(cls.__name__)

        class Finer(Grid):
            def step(self): return super().step(0.1)

        @rs.fuse(strict=True)
        def doubled(x): return twice(x) + 1
        def twice(x): return x * 2
        def depth(n): return n and 1 + depth(n - 1)
        @functools.cache
        def ping(n): return n == 0 or pong(n - 1)
        def pong(n): return n != 0 and ping(n - 1)
        def even(n): return n == 0 or odd(n - 1)
        def odd(n): return n != 0 and even(n - 1)
        def careful(): warnings.warn("old", stacklevel=2)
        def old(): warnings.warn("older", DeprecationWarning, 2)
        @functools.cache
        def square(n): return n * n

        if __name__ == "__main__":
            atexit.register(print, "goodbye")
            grid = Finer.made()
            for _ in range(40): grid.step()
            print(zlib.crc32(grid.u), grid.total.hex(), doubled(np.ones(2)), depth(900), square(3), careful())
            print(even(900), __cached__, __annotations__)
            print(ping(600), old(), copy.deepcopy(twice) is twice, repr(twice)[:15])
            print(sys.argv, sys.path[0], __file__, input(), inspect.signature(grid.step), Grid.step.__doc__)
            print(pickle.loads(cloudpickle.dumps(twice))(2), copy.deepcopy(grid).total, inspect.getsource(twice))
            with multiprocessing.get_context("spawn").Pool(1) as pool: print(pool.map(twice, [1, 2]))
            sys.exit(3)
    """
    module = "import numpy as np\ndef ripple(u): return np.exp(-u * u) * np.sin(u).mean()"
    plain, advice = run_both(tmp_path, {"script.py": script, "tools/waves.py": module}, "-h", "--", "--size=1")
    assert plain.returncode == 3 and "goodbye" in plain.stdout
    assert "what is fused already" in advice and "doubled" in advice


CHAINED = "def f(x): 1 / x\ndef g():\n  try: f(0)\n  except Exception: raise KeyboardInterrupt\nprint(1)\ng()"


@pytest.mark.parametrize("script", [CHAINED, "def f(:", "raise SystemExit('bad')"])
def test_a_failure_looks_as_it_does_plain(tmp_path, script):
    plain, advice = run_both(tmp_path, {"script.py": script})
    assert plain.returncode and "no saving is expected" in advice


@pytest.mark.parametrize(("name", "text"), [("absent.py", "no file 'absent.py'"), (".", "'.' is no Python script")])
def test_what_is_no_script_is_named(monkeypatch, capsys, name, text):
    monkeypatch.setattr(sys, "argv", ["restride", "profile", name])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert text in capsys.readouterr().err
