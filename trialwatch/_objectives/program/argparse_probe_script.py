"""Runs a script up to the parse of its arguments, and writes down what its parser makes of them.

    python up_to_the_parse.py QUESTION.json

This file runs in the script's own interpreter, so it imports nothing of trialwatch. The question
holds several command lines. The script is started with one, and when it calls its parser,
that parser is tried on each. The process then ends, so that nothing is trained.

What the script does before that is kept harmless: it writes to nothing outside a scratch folder,
starts no process, opens no connection, and sees no GPU.
"""

from __future__ import annotations

import argparse
import builtins
import contextlib
import copy
import dataclasses
import enum
import functools
import importlib.abc
import importlib.util
import inspect
import io
import json
import os
import runpy
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

FEW_OPTIONS = 4  # a parser with no more only picks out a config file, and another one follows
MOST_DEPTH = 8
OTHER_PARSERS = {"click": "Command.main", "fire": "Fire", "absl.app": "run"}  # that call the script
GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
# Python's audit events.
_CHANGE_A_PATH = {"os.remove", "os.rename", "os.rmdir", "os.link", "os.symlink", "os.truncate"}
_CHANGE_A_PATH |= {"os.chmod", "os.chown", "os.utime", "shutil.rmtree", "sqlite3.connect"}
_REACH_OUT = {"subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.fork", "os.kill"}
_REACH_OUT |= {"os.killpg", "socket.connect", "socket.getaddrinfo", "socket.sendto"}
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

Parse = Callable[[list[str]], "tuple[Any, list[str]]"]  # to the values, and the words left over


class Probe:
    def __init__(self, question: dict[str, Any]) -> None:
        self.question, self.scratch = question, os.path.realpath(question["scratch"])
        self.lines: list[list[str]] = question["lines"]
        # An empty one could not be told from the `[]` that gets a parser's defaults.
        self.start: list[str] = next(filter(None, self.lines), [])
        self.results: list[dict[str, Any]] = []
        self.options: dict[str, dict[str, Any]] = {}
        self.files_read: set[str] = set()
        self.is_parsing = False
        self.was_hindered = False  # while it parsed, so an error may be our doing

    def run(self) -> NoReturn:
        self.keep_it_harmless()
        self.intercept_argparse()
        patches = {"jsonargparse": self.intercept_jsonargparse, "tyro": self.intercept_tyro}
        patches |= dict.fromkeys(OTHER_PARSERS, self.stop_at_another_parser)
        sys.meta_path.insert(0, AfterImport({**patches, "torch": self.stop_torch}))
        script = self.question["script"]
        sys.argv = [script, *self.start]
        try:
            if self.question["is_module"]:
                sys.path[0] = os.getcwd()
                runpy.run_module(script, run_name="__main__", alter_sys=True)
            else:
                sys.path[0] = os.path.dirname(os.path.realpath(script))
                runpy.run_path(script, run_name="__main__")
        except BaseException as error:
            self.end(f"it ended before its parse, with {type(error).__name__}: {error}")
        self.end("it ended without a parse")

    def end(self, problem: str = "") -> NoReturn:
        answer = {
            "options": self.options,
            "results": self.results,
            "was_hindered": self.was_hindered,
            "files": sorted(self.files_read),
        }
        with open(os.path.join(self.scratch, "answer.json"), "w", encoding="utf-8") as file:
            json.dump(answer | {"problem": "" if self.results else problem}, file)
        os._exit(0)

    def try_each_line(self, given: list[str], parse: Parse) -> None:
        """`given` is what the script passes to its parser, which may be less than it got."""
        taken = [word for word in self.start if word not in given]
        earlier, self.results = self.results, []
        self.is_parsing = True
        for position, line in enumerate(self.lines):
            result = self.result_of(parse, [word for word in line if word not in taken])
            if earlier:
                result["values"] = earlier[position]["values"] | result["values"]
            self.results.append(result)
        self.is_parsing = False

    def result_of(self, parse: Parse, words: list[str]) -> dict[str, Any]:
        said = io.StringIO()
        try:
            with contextlib.redirect_stderr(said), contextlib.redirect_stdout(said):
                parsed, left = parse(words)
        except SystemExit:
            return {"values": {}, "left": [], "error": error_in(said.getvalue())}
        except Exception as error:
            return {"values": {}, "left": [], "error": f"{type(error).__name__}: {error}"}
        return {"values": dict(flattened(parsed, "", 0)), "left": left, "error": ""}

    def is_of_the_command(self, args: Any) -> bool:
        """A script or a library may also parse words of its own."""
        if self.is_parsing:
            return False
        if self.results and args == self.results[self.lines.index(self.start)]["left"]:
            return True
        return args is None or any(word in self.start for word in args)

    def intercept_argparse(self) -> None:
        for name in ("parse_args", "parse_known_args", "parse_intermixed_args"):
            original = getattr(argparse.ArgumentParser, name)
            setattr(argparse.ArgumentParser, name, self.in_place_of(original))

    def in_place_of(self, original: Callable[..., Any]) -> Callable[..., Any]:
        leaves_words = original.__name__ == "parse_known_args"

        def method(parser: Any, args: Any = None, *more: Any, **named: Any) -> Any:
            if not self.is_of_the_command(args):
                return self.without_intercepting(original, parser, args, *more, **named)

            def parse(words: list[str]) -> tuple[Any, list[str]]:
                parsed = original(parser, words, *copy.deepcopy(more), **copy.deepcopy(named))
                return parsed if leaves_words else (parsed, [])

            self.note_options(parser)
            self.try_each_line(sys.argv[1:] if args is None else list(args), parse)
            parses_again = "parse_args" in inspect.stack(0)[1].frame.f_code.co_names
            if not (leaves_words and (parses_again or self.only_prepares(parser))):
                self.end()
            return self.without_intercepting(original, parser, args, *more, **named)

        return method

    def only_prepares(self, parser: Any) -> bool:
        """Whether this parser picks out a word or two, and leaves the rest to another."""
        is_small = not parser.add_help or len(vars(parser)["_actions"]) <= FEW_OPTIONS
        first = self.results[0]
        knows_none_of_ours = all(result["values"] == first["values"] for result in self.results)
        return is_small and knows_none_of_ours and any(result["left"] for result in self.results)

    def without_intercepting(self, function: Callable[..., Any], *args: Any, **named: Any) -> Any:
        was_parsing, self.is_parsing = self.is_parsing, True
        try:
            return function(*args, **named)
        finally:
            self.is_parsing = was_parsing

    def note_options(self, parser: Any) -> None:
        for action in vars(parser)["_actions"]:  # argparse has no public list of them
            for option in action.option_strings:
                self.options[option] = {"dest": action.dest, "is_flag": action.nargs == 0}
            if action.nargs == argparse.PARSER:
                for name in action.choices.keys() & self.start:
                    self.note_options(action.choices[name])

    def intercept_jsonargparse(self, module: Any) -> None:
        module.ArgumentParser.parse_args = self.in_place_of(module.ArgumentParser.parse_args)

    def intercept_tyro(self, module: Any) -> None:
        original = module.cli

        def cli(target: Any, *more: Any, args: Any = None, **named: Any) -> Any:
            if not self.is_of_the_command(args):
                return original(target, *more, args=args, **named)
            # tyro calls what it is given, and that may be the training itself.
            if isinstance(target, type) and not holds_only_data(target):
                self.end(f"tyro would run {target.__name__}")
            harmless = returning_its_arguments(target) if inspect.isfunction(target) else target

            def parse(words: list[str]) -> tuple[Any, list[str]]:
                parsed = original(harmless, *more, args=words, **named)
                return parsed if named.get("return_unknown_args") else (parsed, [])

            self.try_each_line(sys.argv[1:] if args is None else list(args), parse)
            self.end()

        module.cli = cli

    def stop_at_another_parser(self, module: Any) -> None:
        *owners, name = OTHER_PARSERS[module.__name__].split(".")
        problem = f"it parses with {module.__name__}"
        setattr(functools.reduce(getattr, owners, module), name, lambda *_, **__: self.end(problem))

    def stop_torch(self, module: Any) -> None:
        """These work in C++, where the audit hook cannot see them."""
        module.autograd.backward = lambda *_, **__: self.end("it trains before its parse")
        module.save = lambda *_, **__: None

    def keep_it_harmless(self) -> None:
        """A log that is opened, or a folder that is made, goes nowhere. Other changes fail."""
        real_open, real_mkdir, real_putenv = builtins.open, os.mkdir, os.putenv

        def open_(file: Any, mode: str = "r", *more: Any, **named: Any) -> Any:
            if set(mode) & set("wax") and not self.may_write(file):
                file, mode = os.devnull, mode.replace("x", "w")
            return real_open(file, mode, *more, **named)

        def mkdir(path: Any, *more: Any, **named: Any) -> None:
            if self.may_write(path) or os.path.lexists(path):
                real_mkdir(path, *more, **named)

        def putenv(name: Any, value: Any) -> None:
            if os.fsdecode(name) not in GPU_VARIABLES:
                real_putenv(name, value)

        builtins.open = io.open = open_
        os.mkdir, os.putenv = mkdir, putenv
        sys.addaudithook(self.audit)

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not arguments[2] & _WRITES:
            if isinstance(arguments[0], (str, os.PathLike)):
                self.files_read.add(os.path.abspath(arguments[0]))
            return
        named = arguments[:1] if event == "open" else arguments[:2]
        paths = [each for each in named if isinstance(each, (str, bytes, os.PathLike))]
        writes = (event == "open" or event in _CHANGE_A_PATH) and not all(
            map(self.may_write, paths)
        )
        if writes or event in _REACH_OUT:
            self.was_hindered |= self.is_parsing
            raise PermissionError(
                f"trialwatch only asks for the options, so {event} is not allowed"
            )

    def may_write(self, file: Any) -> bool:
        if isinstance(file, int):
            return True
        path = os.path.realpath(os.fsdecode(file))
        return path == os.devnull or path.startswith(self.scratch + os.sep)


class AfterImport(importlib.abc.MetaPathFinder):
    """Calls a function with a module, as soon as that has been imported."""

    def __init__(self, patches: dict[str, Callable[[Any], None]]) -> None:
        self._patches = patches
        self._is_looking = False

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> Any:
        if fullname not in self._patches or self._is_looking:
            return None
        self._is_looking = True
        try:
            spec: Any = importlib.util.find_spec(fullname)
        finally:
            self._is_looking = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                self._patches[fullname](module)

            spec.loader.exec_module = execute_and_patch
        return spec


def holds_only_data(kind: type) -> bool:
    marks = ("__dataclass_fields__", "_fields", "model_fields", "__attrs_attrs__")
    return any(hasattr(kind, mark) for mark in marks)


def returning_its_arguments(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def stand_in(*args: Any, **named: Any) -> dict[str, Any]:
        bound = inspect.signature(function).bind(*args, **named)
        bound.apply_defaults()
        return dict(bound.arguments)

    return stand_in


def flattened(value: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Each value under its dotted name, as JSON can hold it."""
    has_fields = isinstance(value, argparse.Namespace) or dataclasses.is_dataclass(value)
    has_fields = has_fields or type(value).__name__ == "Namespace" or hasattr(value, "model_dump")
    if isinstance(value, type) or not (has_fields or isinstance(value, dict)) or depth > MOST_DEPTH:
        yield name, plain(value, depth)
        return
    if name and not has_fields:
        yield name, plain(value, depth)
    for key, inner in fields_of(value).items():
        yield from flattened(inner, f"{name}.{key}" if name else str(key), depth + 1)


def fields_of(value: Any) -> dict[Any, Any]:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return value if isinstance(value, dict) else vars(value)


def plain(value: Any, depth: int) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, enum.Enum):
        return plain(value.value, depth)
    if isinstance(value, (list, tuple)) and depth <= MOST_DEPTH:
        return [plain(inner, depth + 1) for inner in value]
    if isinstance(value, dict) and depth <= MOST_DEPTH:
        return {str(key): plain(inner, depth + 1) for key, inner in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else f"<{type(value).__name__}>"


def error_in(said: str) -> str:
    """A parser's complaint, without its usage or the box around it."""
    _, found, error = said.rpartition("error: ")
    text = "".join(sign for sign in (error if found else said) if not "─" <= sign <= "╿")
    return " ".join(text.split())[:300] or "it exited"


if __name__ == "__main__":
    with open(sys.argv[1], encoding="utf-8") as question_file:
        asked = json.load(question_file)
    Probe(asked).run()
