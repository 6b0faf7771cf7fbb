"""`python -m restride profile script.py [args]`."""

import argparse
from pathlib import Path

from restride.advice.scripts import run_with_advice


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m restride")
    summary = "run a script, and list its functions by the time that restride.fuse is expected to save"
    command = parser.add_subparsers(required=True).add_parser("profile", help=summary, description=summary)
    command.add_argument("script", nargs=argparse.PARSER, help="the script, followed by its own arguments")
    script, *arguments = parser.parse_args().script
    if Path(script).is_dir() or Path(script).suffix in (".zip", ".pyz", ".pyc", ".ipynb"):
        command.error(f"{script!r} is no Python script; give a .py file that calls it")
    if not Path(script).is_file():
        command.error(f"there is no file {script!r}")
    run_with_advice(script, arguments)


if __name__ == "__main__":
    main()
