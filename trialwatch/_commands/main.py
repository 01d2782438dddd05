"""Reads the arguments and turns errors into exit statuses. It imports little, for `--help`."""

import argparse
import gc
import importlib
import os
import re
import sys
from collections.abc import Callable, Sequence
from keyword import iskeyword
from pathlib import Path
from typing import NamedTuple, NoReturn

from trialwatch._core.errors import InputError, SearchError, describe_error
from trialwatch._core.ownership import SET_ASIDE
from trialwatch._core.secrets import without_secrets
from trialwatch._core.text import did_you_mean, printable, printable_lines
from trialwatch._core.version import __version__


class Command(NamedTuple):
    home: str  # the module that has it
    takes: str
    does: str


FILE = "study.yaml"
GROUPS = {
    "Start": {
        "try": Command("run", FILE, "run one trial in the foreground, and store nothing"),
        "check": Command("check", FILE, "check the file, and print it as understood"),
        "run": Command("run", FILE, "run the study, or go on with it (the default)"),
    },
    "Look": {
        "status": Command("reading", "STUDY", "counts, running trials and failures"),
        "best": Command("reading", "STUDY", "the best trials"),
        "show": Command("reading", "STUDY TRIAL", "one trial: its end, curve, files and log"),
        "compare": Command("reading", "STUDY STUDY...", "studies side by side"),
        "dashboard": Command("reading", "STUDY", "open it in optuna-dashboard"),
    },
    "Steer": {
        "stop": Command("steer", "STUDY TRIAL...", "prune running trials"),
        "retry": Command("steer", "STUDY [TRIAL...]", "queue these, or the failed ones, again"),
        "exclude": Command("steer", "STUDY TRIAL...", "take trials out of every ranking"),
    },
    "Confirm": {
        "rerun": Command("run", FILE, "train the best again: new seeds, or longer"),
        "replay": Command("reading", "STUDY", "what other pruners would have saved and lost"),
    },
    "Keep": {
        "report": Command("reading", "STUDY", "write one self-contained HTML page"),
        "export": Command("reading", "STUDY", "print CSV: a row a trial, or a row an epoch"),
        "clean": Command("steer", "STUDY", "list or delete the weights of beaten trials"),
    },
}
COMMANDS = {name: command for group in GROUPS.values() for name, command in group.items()}
_EPILOG = """\
STUDY is a study file, a study's folder or its database. TRIAL is a number, a
uid or `best`. `trialwatch study.yaml` is `trialwatch run study.yaml`. After a
study file come key=value overrides, such as trials=100 or space.lr.high=0.01.

exit status: 0 done; 1 stopped by failures, or no trial succeeded; 2 bad input,
or the code has changed; 130 and 143 after SIGINT and SIGTERM."""


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = _parse(list(sys.argv[1:] if argv is None else argv))
        if argv is None and arguments.command not in ("run", "rerun", "try", "dashboard"):
            gc.disable()  # these end soon, and collecting would take a third of their time
        for stream in (sys.stdout, sys.stderr):
            if hasattr(stream, "reconfigure"):
                stream.reconfigure(errors="backslashreplace")
        study, command = _study(arguments), COMMANDS[arguments.command]
        home = importlib.import_module(f"trialwatch._commands.{command.home}")
        status: int = getattr(home, arguments.command + "_" * iskeyword(arguments.command))(
            study, arguments
        )
        sys.stdout.flush()
        if not gc.isenabled():
            gc.freeze()  # and so would the last collection, on the way out
        return status
    except (InputError, SearchError) as error:
        print(f"error: {printable_lines(without_secrets(str(error)))}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (OSError, UnicodeError) as error:
        print(f"error: {printable(describe_error(error))}", file=sys.stderr)
        return 1


def _study(arguments: argparse.Namespace) -> object:
    """It also parts the words after the study into overrides and trials, or more studies."""
    takes, words = COMMANDS[arguments.command].takes, arguments.overrides
    from trialwatch._study.locate import load, locate

    if takes == FILE:
        return load(arguments.study, words)
    if arguments.command == "clean" and not words and _is_a_runs_folder(Path(arguments.study)):
        return Path(arguments.study)
    if arguments.command == "compare":  # an override belongs to the study before it
        studies: list[list[str]] = []
        for word in [arguments.study, *words]:
            if studies and re.match(r"[\w.]+=", word) and not os.path.exists(word):
                studies[-1].append(word)
            else:
                studies.append([word])
        if len(studies) < 2:
            raise InputError("compare needs two studies or more.")
        return [locate(study, overrides) for study, *overrides in studies]
    if "TRIAL" in takes:
        arguments.overrides = [word for word in words if "=" in word]
        given = len(trials := [word for word in words if "=" not in word])
        if (not given and "[" not in takes) or (given > 1 and "..." not in takes):
            raise InputError(
                f"Write: trialwatch {arguments.command} {takes}. TRIAL is a number, a uid or best."
            )
        arguments.trials = trials
    return locate(arguments.study, arguments.overrides)


def _is_a_runs_folder(path: Path) -> bool:
    """Whether a `Run` with no study has set an earlier one's files aside there."""
    return (path / SET_ASIDE / "1").is_dir() and not (path / "trials").exists()


def _overview() -> str:
    lines = ["Watch the trials of a hyperparameter search."]
    for title, group in GROUPS.items():
        lines += ["", title, *(f"  {f'{n} {c.takes}':24}{c.does}" for n, c in group.items())]
    return "\n".join(lines)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))  # it repeats what was typed


def _parse(words: list[str]) -> argparse.Namespace:
    parser = _Parser(
        prog="trialwatch",
        usage="trialwatch [COMMAND] STUDY [key=value ...] [options]",
        description=_overview(),
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"trialwatch {__version__}")
    parsers = {}
    for name, command in COMMANDS.items():
        usage = f"trialwatch {name} {command.takes} [key=value ...] [options]"
        sub = parsers[name] = _Parser(f"trialwatch {name}", usage, command.does)
        where = "the study file" + ", its folder or its database" * (command.takes != FILE)
        sub.add_argument("study", metavar=command.takes.split()[0], help=where)
        sub.add_argument("overrides", nargs="*", default=[], help=argparse.SUPPRESS)
        sub.set_defaults(command=name)
    _add_options(parsers)
    if not words or words[0] in ("-h", "--help", "--version"):
        parser.parse_args(words)
        parser.error("name a study file, or see --help")
    if words[0] in COMMANDS:
        return parsers[words[0]].parse_intermixed_args(words[1:])
    if len(words) > 1 and words[0].isalpha() and not os.path.isfile(words[0]):
        raise InputError(f"'{words[0]}' is not a command. {did_you_mean(words[0], COMMANDS)}")
    return parsers["run"].parse_intermixed_args(words)


def _add_options(parsers: dict[str, _Parser]) -> None:
    add = {name: parser.add_argument for name, parser in parsers.items()}
    for name in ("run", "rerun"):
        add[name]("-v", "--verbose", action="store_true", help="show what trials print")
    for name in ("status", "best", "show", "compare", "rerun", "replay"):
        add[name]("--json", action="store_true", help="print JSON")
    add["try"]("--trial", help="repeat this one: a number, a uid or best")
    add["exclude"]("--undo", action="store_true", help="bring them back")
    add["clean"]("--yes", action="store_true", help="delete them")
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
