"""The entry point: parses the command line, runs one command, and gives the exit status.

To add a command:

1. Write a function `(arguments: argparse.Namespace) -> int` in a module of this package. It gets
   `arguments.study`, `arguments.overrides`, its options, and `arguments.trials` if it takes any.
   It returns the exit status, or raises `InputError` or `SearchError`.
2. Add a `Command` to `GROUPS`, from which the parser and `--help` are made. Its `Operands` say
   whether it takes trials. If it trains or serves, set `runs_long`: a short command runs with the
   garbage collector off.

A command's module is imported only when the command runs, so that `--help` is quick.
"""

import argparse
import enum
import gc
import os
import pkgutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from trialwatch._core.errors import InputError, SearchError, describe_error
from trialwatch._core.secrets import without_secrets
from trialwatch._core.text import did_you_mean, printable, printable_lines
from trialwatch._core.version import __version__


class Operands(enum.Enum):
    """What a command takes besides overrides and options. The value is how `--help` writes it."""

    FILE = "study.yaml"
    FILE_AND_TRIALS = "study.yaml [TRIAL...]"
    STUDY = "STUDY"
    STUDIES = "STUDY STUDY..."  # the later studies are left among `arguments.overrides`
    ONE_TRIAL = "STUDY TRIAL"
    TRIALS = "STUDY TRIAL..."
    OPTIONAL_TRIALS = "STUDY [TRIAL...]"
    TRAINING = "-- COMMAND..."  # as `arguments.command`; or a function, as `arguments.function`


_WITH_A_FILE = (Operands.FILE, Operands.FILE_AND_TRIALS)
_WITH_OPTIONAL_TRIALS = (Operands.OPTIONAL_TRIALS, Operands.FILE_AND_TRIALS)
_WITH_TRIALS = (Operands.ONE_TRIAL, Operands.TRIALS, *_WITH_OPTIONAL_TRIALS)


class Option:
    """The arguments of one call of `ArgumentParser.add_argument`."""

    def __init__(self, *flags: str, **keywords: Any) -> None:
        self.flags = flags
        self.keywords = keywords


class Command(NamedTuple):
    function: str  # as `module:name`, within this package
    operands: Operands
    summary: str
    options: Sequence[Option] = ()
    runs_long: bool = False  # it trains or serves, and so needs the garbage collector


def _whole_number(low: int, high: int = 10**9) -> Callable[[str], int]:
    """An argparse `type` that takes the whole numbers from `low` to `high`."""

    def parse(text: str) -> int:
        if not text.isdecimal() or not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {low} to {high}")
        return int(text)

    return parse


JSON = Option("--json", action="store_true", help="print JSON")
VERBOSE = Option("-v", "--verbose", action="store_true", help="show what trials print")

# Every command, under its heading in `--help`.
GROUPS = {
    "Start": {
        "init": Command(
            "init.command:init",
            Operands.TRAINING,
            "write a study file for a command or a function",
            [
                Option(
                    "-o",
                    "--output",
                    type=Path,
                    default=Path("study.yaml"),
                    metavar="FILE",
                    help="(default: study.yaml)",
                ),
                Option("--metric", metavar="KEY", help="the figure to optimise"),
                Option("--wait", metavar="TIME", help="for the metric, at most (default: 30m)"),
            ],
            runs_long=True,
        ),
        "try": Command(
            "trying:try_",
            Operands.FILE,
            "run one trial in the foreground, and store nothing",
            [
                Option("--trial", help="train this one again: a number, a uid, best or baseline"),
                Option("--keep", type=Path, metavar="FOLDER", help="keep what it trains there"),
            ],
            runs_long=True,
        ),
        "check": Command(
            "check:check", Operands.FILE, "check the file, and print it as understood"
        ),
        "run": Command(
            "run:run",
            Operands.FILE,
            "run the study, or go on with it (the default)",
            [VERBOSE],
            runs_long=True,
        ),
    },
    "Look": {
        "status": Command(
            "status:status", Operands.STUDY, "counts, running trials and failures", [JSON]
        ),
        "best": Command(
            "best:best",
            Operands.STUDY,
            "the best trials",
            [JSON, Option("-n", type=_whole_number(1), help="how many (default: 5, or the front)")],
        ),
        "show": Command(
            "show:show",
            Operands.ONE_TRIAL,
            "one trial: its end, curve, files and log",
            [
                JSON,
                Option("--command", action="store_true", help="print the line that trains it"),
                Option("--config", action="store_true", help="print its config, filled in"),
            ],
        ),
        "compare": Command("compare:compare", Operands.STUDIES, "studies side by side", [JSON]),
        "dashboard": Command(
            "dashboard:dashboard",
            Operands.STUDY,
            "open it in optuna-dashboard",
            [Option("--port", type=_whole_number(0, 65535), default=8080, help="(default: 8080)")],
            runs_long=True,
        ),
    },
    "Steer": {
        "stop": Command("steer:stop", Operands.TRIALS, "prune running trials"),
        "retry": Command(
            "steer:retry", Operands.OPTIONAL_TRIALS, "queue these, or the failed ones, again"
        ),
        "exclude": Command(
            "steer:exclude",
            Operands.TRIALS,
            "take trials out of every ranking",
            [Option("--undo", action="store_true", help="bring them back")],
        ),
    },
    "Confirm": {
        "rerun": Command(
            "rerun:rerun",
            Operands.FILE_AND_TRIALS,
            "train these, or the best, under new seeds",
            [
                VERBOSE,
                JSON,
                Option("-n", type=_whole_number(1), help="how many of the best (default: 3)"),
                Option(
                    "--seeds", type=_whole_number(1, 1000), default=5, help="for each (default: 5)"
                ),
            ],
            runs_long=True,
        ),
        "replay": Command(
            "replay:replay",
            Operands.STUDY,
            "what other pruners would have saved and lost",
            [
                JSON,
                Option(
                    "-n",
                    type=_whole_number(1),
                    default=100,
                    help="the first N trials (default: 100)",
                ),
            ],
        ),
    },
    "Keep": {
        "report": Command(
            "report.command:report",
            Operands.STUDY,
            "write an HTML page, or a Markdown appendix",
            [
                Option(
                    "-o",
                    "--output",
                    type=Path,
                    metavar="FILE",
                    help="(default: <output>/report.html)",
                )
            ],
        ),
        "export": Command(
            "export:export",
            Operands.STUDY,
            "print CSV: a row a trial, or a row an epoch",
            [Option("--epochs", action="store_true", help="a row an epoch")],
        ),
        "clean": Command(
            "steer:clean",
            Operands.STUDY,
            "list or delete the weights of beaten trials",
            [Option("--yes", action="store_true", help="delete them")],
        ),
    },
}
COMMANDS = {name: command for group in GROUPS.values() for name, command in group.items()}
DEFAULT_COMMAND = "run"

_EPILOG = """\
STUDY is a study file, a study's folder or its database. TRIAL is a number, a
uid, `best` or `baseline`. `trialwatch study.yaml` is short for `trialwatch run
study.yaml`. After a study file come key=value overrides, such as trials=100 or
space.lr.high=0.01.

exit status: 0 done; 1 stopped by failures, or no trial succeeded; 2 bad input,
or the code has changed; 130 and 143 after SIGINT and SIGTERM."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, or else this process's own, and return its exit status.

    An error that is no bug of ours is printed as a message, with no traceback.
    """
    try:
        words = sys.argv[1:] if argv is None else list(argv)
        command, arguments = _parse(words)
        return _run_command(command, arguments, owns_process=argv is None)
    except (InputError, SearchError) as error:
        print(f"error: {printable_lines(without_secrets(str(error)))}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python's last flush must not fail as well.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (OSError, UnicodeError) as error:
        print(f"error: {printable(describe_error(error))}", file=sys.stderr)
        return 1


def _run_command(command: Command, arguments: argparse.Namespace, owns_process: bool) -> int:
    if owns_process and not command.runs_long:
        gc.disable()  # the process ends soon, and collecting would take a third of its time
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")  # the encoding may lack a character
    function = pkgutil.resolve_name(f"trialwatch._commands.{command.function}")
    exit_status: int = function(arguments)
    sys.stdout.flush()  # here, where `main` still catches a broken pipe
    if not gc.isenabled():
        gc.freeze()  # Python collects once more on its way out, even when told not to
    return exit_status


class _Parser(argparse.ArgumentParser):
    """An argument parser whose errors, which repeat what was typed, show no secret."""

    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def _parse(words: list[str]) -> tuple[Command, argparse.Namespace]:
    """The command that these words name, and its arguments.

    Each command has a parser of its own, because argparse's subcommands allow neither a default
    command nor options among the operands.
    """
    if not words or words[0] in ("-h", "--help", "--version"):
        parser = _top_level_parser()
        parser.parse_args(words)  # exits, unless there are no words
        parser.error("name a study file, or see --help")

    if words[0] in COMMANDS:
        name, *rest = words
    elif len(words) > 1 and words[0].isalpha() and not os.path.isfile(words[0]):
        raise InputError(f"'{words[0]}' is not a command. {did_you_mean(words[0], COMMANDS)}")
    else:
        name = DEFAULT_COMMAND
        rest = words

    command = COMMANDS[name]
    if command.operands is Operands.TRAINING:
        return command, _parse_training(name, command, rest)
    arguments = _command_parser(name, command).parse_intermixed_args(rest)
    if command.operands in _WITH_TRIALS:
        _separate_trials(name, command.operands, arguments)
    return command, arguments


def _top_level_parser() -> _Parser:
    lines = ["Watch the trials of a hyperparameter search."]
    for heading, group in GROUPS.items():
        lines += ["", heading]
        for name, command in group.items():
            usage = f"{name} {command.operands.value}"
            lines.append(f"  {usage:29}{command.summary}")
    parser = _Parser(
        prog="trialwatch",
        usage="trialwatch [COMMAND] STUDY [key=value ...] [options]",
        description="\n".join(lines),
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"trialwatch {__version__}")
    return parser


def _command_parser(name: str, command: Command) -> _Parser:
    operands = command.operands.value
    parser = _Parser(
        prog=f"trialwatch {name}",
        usage=f"trialwatch {name} {operands} [key=value ...] [options]",
        description=command.summary,
    )
    study_help = "the study file"
    if command.operands not in _WITH_A_FILE:
        study_help += ", its folder or its database"
    parser.add_argument("study", metavar=operands.split()[0], help=study_help)
    parser.add_argument("overrides", nargs="*", default=[], help=argparse.SUPPRESS)
    for option in command.options:
        parser.add_argument(*option.flags, **option.keywords)
    return parser


def _parse_training(name: str, command: Command, words: list[str]) -> argparse.Namespace:
    """Parse our own options, and a function with its values. All behind `--` is a command."""
    parser = _Parser(
        prog=f"trialwatch {name}",
        usage=f"trialwatch {name} [options] -- COMMAND...\n"
        f"       trialwatch {name} [options] FILE.py:FUNCTION [name=value ...]",
        description=command.summary,
    )
    parser.add_argument("function", nargs="*", default=[], help=argparse.SUPPRESS)
    for option in command.options:
        parser.add_argument(*option.flags, **option.keywords)
    end = words.index("--") if "--" in words else len(words)
    arguments, unknown = parser.parse_known_intermixed_args(words[:end])
    arguments.command = words[end + 1 :]
    names_a_function = bool(arguments.function) and ":" in arguments.function[0]
    is_a_function = names_a_function and not arguments.command
    is_a_command = bool(arguments.command) and not arguments.function
    if unknown or not (is_a_function or is_a_command):
        parser.error("put -- before a command, or name a function, such as train.py:train")
    return arguments


def _separate_trials(name: str, operands: Operands, arguments: argparse.Namespace) -> None:
    """Move the words that have no `=` from `arguments.overrides` to `arguments.trials`."""
    words = arguments.overrides
    arguments.overrides = [word for word in words if "=" in word]
    arguments.trials = [word for word in words if "=" not in word]
    too_few = not arguments.trials and operands not in _WITH_OPTIONAL_TRIALS
    too_many = len(arguments.trials) > 1 and operands is Operands.ONE_TRIAL
    if too_few or too_many:
        raise InputError(
            f"Write: trialwatch {name} {operands.value}. "
            "TRIAL is a number, a uid, best or baseline."
        )
