"""What the `interv` and `cora` commands have in common."""

import io
import re
import signal
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from interv.errors import IntervError
from interv.report import folder
from interv.tasks.example import Example
from interv.tasks.task import Task

Columns = Annotated[
    list[str] | None, Option(metavar="OURS=YOURS", help="Map a column, as in input=question. Repeatable.")
]
Device = Annotated[str | None, Option(help="Such as cpu or cuda:1. By default a GPU if there is one.")]
Dtype = Annotated[str | None, Option(help="float32, bfloat16 or float16. By default float32 on a CPU.")]


def command(help: str) -> typer.Typer:
    return typer.Typer(help=help, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def require_new(out: Path) -> None:
    if out.exists():
        raise IntervError(f"{out} exists. Choose another name for --out, or remove it.")
    folder.require_writable(out.parent)


def unescaped(template: str) -> str:
    """Shells pass a backslash and an n where the user means a line break."""
    return re.sub(r"\\([nt\\])", lambda match: {"n": "\n", "t": "\t", "\\": "\\"}[match[1]], template)


def column_map(pairs: list[str] | None) -> dict[str, str]:
    if bad := [pair for pair in pairs or () if "=" not in pair]:
        raise IntervError(f"--column {bad[0]} needs our name and yours, as in --column input=question.")
    return dict(pair.split("=", 1) for pair in pairs or ())


def read_queries(file: Path | None, texts: list[str] | None, image: Path | None, columns: list[str] | None) -> Task:
    if (file is None) == (not texts and image is None):
        raise IntervError("Give the queries either as a file or with --query and --image.")
    if file is None:
        return Task(Example(text, image=image) for text in texts or [""])
    return Task.from_file(file, columns=column_map(columns), labelled=False)


def run_command(app: typer.Typer, name: str, arguments: list[str] | None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that clean-ups run
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"Warning: {message}", file=sys.stderr)
            app(arguments, prog_name=name)
    except (IntervError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    finally:
        signal.signal(signal.SIGTERM, before)
