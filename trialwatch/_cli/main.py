"""Reads the arguments and turns errors into exit statuses. It imports little, for `--help`."""

import argparse
import gc
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from trialwatch._errors import InputError, SearchError, describe
from trialwatch._text import did_you_mean, printable, printable_lines, without_passwords
from trialwatch._version import __version__

COMMANDS = {
    "run": "run the study, or go on with it (the default)",
    "check": "check the file and the function, and print the settings as understood",
    "status": "count the trials, and list those that are running or failed",
    "best": "print the best trials",
    "export": "print CSV: a row a trial, or a row an epoch",
    "dashboard": "open the study in optuna-dashboard",
    "report": "write one self-contained HTML page",
    "rerun": "train the best trials again under new seeds",
    "replay": "show what other pruners would have saved and lost",
}
_HOMES = {"run": "running", "rerun": "running", "check": "checking"}
_EPILOG = """\
`trialwatch study.yaml` is `trialwatch run study.yaml`. Every command takes key=value
overrides after the file, such as trials=100 or space.lr.high=0.01.

exit status: 0 done; 1 stopped by failures, or no trial succeeded; 2 bad input, with
nothing written; 130 and 143 after SIGINT and SIGTERM."""


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = _parse(list(sys.argv[1:] if argv is None else argv))
        if argv is None and arguments.command not in ("run", "rerun", "dashboard"):
            gc.disable()  # these end soon, and collecting would take a third of their time
        from trialwatch._config import study_file

        for stream in (sys.stdout, sys.stderr):
            if hasattr(stream, "reconfigure"):
                stream.reconfigure(errors="backslashreplace")
        study = study_file.load(arguments.study, arguments.overrides)
        home = _HOMES.get(arguments.command, "reading")
        commands = importlib.import_module(f"trialwatch._cli.{home}")
        status: int = getattr(commands, arguments.command)(study, arguments)
        sys.stdout.flush()
        if not gc.isenabled():
            gc.freeze()  # and so would the last collection, on the way out
        return status
    except (InputError, SearchError) as error:
        print(f"error: {printable_lines(without_passwords(str(error)))}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0

    except (OSError, UnicodeError) as error:
        print(f"error: {printable(describe(error))}", file=sys.stderr)
        return 1


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))  # it repeats what was typed


def _parse(words: list[str]) -> argparse.Namespace:
    parser = _Parser(
        prog="trialwatch",
        description="Watch the trials of a hyperparameter search.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"trialwatch {__version__}")
    choices = parser.add_subparsers(metavar="COMMAND study.yaml", required=True, prog="trialwatch")
    parsers = {name: choices.add_parser(name, help=text) for name, text in COMMANDS.items()}
    for name, sub in parsers.items():
        sub.description = COMMANDS[name]
        sub.add_argument("study", metavar="study.yaml", help="the study file")
        sub.add_argument("overrides", nargs="*", default=[], metavar="key=value")
        sub.set_defaults(command=name)
    _add_options(parsers)
    if not words or words[0] in ("-h", "--help", "--version"):
        parser.parse_args(words)
    if words[0] in COMMANDS:
        return parsers[words[0]].parse_intermixed_args(words[1:])
    if len(words) > 1 and words[0].isalpha() and not os.path.isfile(words[0]):
        raise InputError(f"'{words[0]}' is not a command. {did_you_mean(words[0], COMMANDS)}")
    return parsers["run"].parse_intermixed_args(words)


def _add_options(parsers: dict[str, _Parser]) -> None:
    add = {name: parser.add_argument for name, parser in parsers.items()}
    for name in ("run", "rerun"):
        add[name]("-v", "--verbose", action="store_true", help="show what trials print")
    for name in ("status", "best", "rerun", "replay"):
        add[name]("--json", action="store_true", help="print JSON")
    add["best"]("-n", type=_between(1), help="how many (default: 5, or the front)")
    add["export"]("--epochs", action="store_true", help="a row an epoch")
    add["dashboard"]("--port", type=_between(0, 65535), default=8080, help="(default: 8080)")
    add["report"](
        "-o", "--output", type=Path, metavar="FILE", help="(default: <output>/report.html)"
    )
    add["rerun"]("-n", type=_between(1), default=3, help="how many trials (default: 3)")
    add["rerun"]("--seeds", type=_between(1, 1000), default=5, help="for each (default: 5)")
    add["replay"]("-n", type=_between(1), default=100, help="the first N trials (default: 100)")


def _between(least: int, most: int = 10**9) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a whole number from {least} to {most}"
            )
        return int(text)

    return read
