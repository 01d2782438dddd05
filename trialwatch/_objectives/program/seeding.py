"""Tells whether a trial's seed is of no use to a program, so that reruns would all be the same.

A program that gets no seed and sets none draws other numbers each time, and its reruns are as good
as seeded ones. So the seed is called ignored only if the program does not get it, and also

- a fixed seed is evident: in the command, the space, a config, an option's default or the code; or
- all of the program's code can be seen, and nothing in it is random.

This reads the code, and runs none of it.
"""

import ast
import re
import sys
from collections.abc import Iterator
from itertools import pairwise
from pathlib import PurePath
from typing import Any

from trialwatch._config.parameters import Range, values_of
from trialwatch._config.space import Space
from trialwatch._core.serialization import as_text
from trialwatch._objectives.program.arguments import OPTION, base_name, placeholders_in
from trialwatch._objectives.program.command_line import CommandLine
from trialwatch._objectives.program.local_code import LocalCode

# The seed of the whole training, as `base_name` spells it. One such as `split_seed` may stay fixed.
_SEED_NAME = re.compile(r"(random|manual|rng|global|torch|train|training|run)?seed(everything)?")
_SEED_PLACEHOLDER = re.compile(r"(?<![${])\{seed\}")  # `${seed}` is OmegaConf's
_KEY_AND_NUMBER = re.compile(r"""([\w.-]+)["']?[ \t]*[:=][ \t]*(\d+)\b""")

# The ends of the dotted names of the calls that seed every generator, or the framework's own.
_SEEDS_THE_TRAINING = re.compile(
    r"(^|\.)(seed_everything|(set|fix|setup|init)_(random_|all_)?seeds?|seed_all)$"
    r"|^(torch\.(random\.)?)?manual_seed$"
)
_SEEDS_PYTHON_OR_NUMPY = re.compile(r"(^|\.)random\.seed$")
_FRAMEWORKS = {"torch", "lightning", "pytorch_lightning", "tensorflow", "keras", "transformers"}

_LIBRARIES_WITHOUT_CHANCE = {"numpy", "yaml", "ruamel", "hydra", "omegaconf", "tyro", "click"}
_SIGN_OF_CHANCE = re.compile(
    r"rand|secrets|uuid|getpid|time\(|_counter|monotonic|subprocess|system"
)

_THE_TRIALS_SEED = (
    "the trial's seed: from an option to which the command gives {seed}, or from the environment "
    "variable TRIALWATCH_SEED"
)


def why_seed_is_ignored(line: CommandLine, space: Space, code: LocalCode) -> str | None:
    """Why new seeds would change nothing, and the mend. None if reruns may well differ."""
    if _gets_the_seed(line, space, code):
        return None
    trees = code.syntax_trees()
    reasons = (
        *_fixed_in_the_space(space),
        *_fixed_in_the_command(line),
        *_fixed_in_a_config(line, code),
        *_fixed_by_a_default(line, trees),
        *_fixed_by_a_call(trees),
    )
    if reasons:
        return reasons[0]
    if _has_no_sign_of_chance(line, code, trees):
        option = next((option for option, _ in _seed_options(trees)), "--seed")
        return f"the command takes no seed. Add {_passing(option, line)} to it."
    return None


def _gets_the_seed(line: CommandLine, space: Space, code: LocalCode) -> bool:
    if code.mentions("TRIALWATCH_SEED"):
        return True
    texts = [
        word
        for by_value in line.exact_words.values()
        for each in by_value.values()
        for word in each
    ]
    parameters = space.parameters
    if "seed" in parameters:  # it is what `{seed}` means everywhere but in its own value
        texts = []
        parameters = {"seed": parameters["seed"]}
    elif any("seed" in placeholders_in(word) for word in line.command):
        return True
    texts += [
        as_text([*values_of(each)]) for each in parameters.values() if not isinstance(each, Range)
    ]
    return any(_SEED_PLACEHOLDER.search(text) for text in texts)


def _is_seed(name: str) -> bool:
    return _SEED_NAME.fullmatch(base_name(name.lstrip("+"))) is not None


def _passing(option: str, line: CommandLine) -> str:
    """The words that give an option the trial's seed."""
    return f"{option.lstrip('-')}={{seed}}" if line.style == "hydra" else f"{option} {{seed}}"


def _fixed_in_the_space(space: Space) -> Iterator[str]:
    for name, parameter in space.parameters.items():
        if _is_seed(name) and (isinstance(parameter, Range) or _is_fixed(parameter.at(0))):
            yield f'the space sets {name}, so a rerun gets the same. Write `{name}: "{{seed}}"`.'


def _is_fixed(seed: Any) -> bool:
    """Whether a value is a seed. By custom, null and -1 ask for a random one."""
    return type(seed) is int and seed >= 0


def _fixed_in_the_command(line: CommandLine) -> Iterator[str]:
    for before, word in pairwise(line.command):
        key, equals_sign, value = word.partition("=")
        if equals_sign and _is_seed(key) and value.isdecimal():
            yield f"the command has {word}. Write {key}={{seed}} in its place."
        elif OPTION.fullmatch(before) and _is_seed(before) and word.isdecimal():
            yield f"the command has {before} {word}. Write {before} {{seed}} in its place."


def _fixed_in_a_config(line: CommandLine, code: LocalCode) -> Iterator[str]:
    if line.config:
        values = line.config.values_of(filter(_is_seed, line.config.paths()))
        for name, value in values.items():
            if _is_fixed(value):
                yield f'the config has {name}: {value}. Add `{name}: "{{seed}}"` to the space.'
    for file, text in code.files.items():
        if file.endswith(".py"):
            continue
        for key, value in _KEY_AND_NUMBER.findall(text):
            if _is_seed(key):
                mend = f"Add {key}={{seed}} to the command, under that key's whole path."
                if line.style != "hydra":
                    mend = "Give the program {seed} in its place, or read TRIALWATCH_SEED there."
                yield f"{file} sets {key} to {value}. {mend}"


def _fixed_by_a_default(line: CommandLine, trees: dict[str, ast.AST]) -> Iterator[str]:
    for option, default in _seed_options(trees):
        if _is_fixed(default):
            yield (
                f"the command takes no seed, so the script's {option} is always {default}. "
                f"Add {_passing(option, line)} to it."
            )


def _seed_options(trees: dict[str, ast.AST]) -> Iterator[tuple[str, Any]]:
    """Each option by which the script takes a seed, with its default if that is a constant."""
    names = {name for tree in trees.values() for name in _imported_names(tree)}
    takes_fields = not names.isdisjoint(("tyro", "HfArgumentParser", "jsonargparse", "hydra"))
    takes_arguments = not names.isdisjoint(("tyro", "fire", "typer", "jsonargparse"))
    for tree in trees.values():
        for node in ast.walk(tree):
            if isinstance(node, ast.Call):
                yield from _options_declared_by(node, tree)
            elif isinstance(node, ast.ClassDef) and takes_fields:
                for field in node.body:
                    if isinstance(field, ast.AnnAssign) and _is_seed(ast.unparse(field.target)):
                        yield f"--{ast.unparse(field.target)}", _constant(field.value, tree)
            elif isinstance(node, ast.FunctionDef) and takes_arguments:
                with_defaults = zip(node.args.args[::-1], node.args.defaults[::-1], strict=False)
                for argument, default in with_defaults:
                    if node.name in ("main", "train") and _is_seed(argument.arg):
                        yield f"--{argument.arg}", _constant(default, tree)
    if "HfArgumentParser" in names and any(name.endswith("TrainingArguments") for name in names):
        yield "--seed", 42


def _options_declared_by(call: ast.Call, tree: ast.AST) -> Iterator[tuple[str, Any]]:
    """The seed's option, if a call declares it: for argparse, click, absl or LightningCLI."""
    function = ast.unparse(call.func)
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    literals = [node.value for node in call.args if isinstance(node, ast.Constant)]
    texts = [literal for literal in literals if isinstance(literal, str)]
    if function.endswith(("add_argument", "option")):
        for text in texts:
            if OPTION.fullmatch(text) and _is_seed(text):
                yield text, _constant(keywords.get("default"), tree)
    elif function.endswith("DEFINE_integer") and len(call.args) > 1 and texts:
        if _is_seed(texts[0]):
            yield f"--{texts[0]}", _constant(call.args[1], tree)
    elif function.endswith("LightningCLI"):
        default = _constant(keywords.get("seed_everything_default", ast.Constant(True)), tree)
        yield "--seed_everything", 0 if default is True else default  # true stands for the seed 0


def _fixed_by_a_call(trees: dict[str, ast.AST]) -> Iterator[str]:
    # With a framework, NumPy's seed may fix only the data, and leave the weights to chance.
    has_framework = any(_FRAMEWORKS & _imported_names(tree) for tree in trees.values())
    for file, tree in trees.items():
        for call in ast.walk(tree):
            if not isinstance(call, ast.Call):
                continue
            function = ast.unparse(call.func)
            keywords = {keyword.arg: keyword.value for keyword in call.keywords}
            is_seeding = _SEEDS_THE_TRAINING.search(function) or (
                _SEEDS_PYTHON_OR_NUMPY.search(function) and not has_framework
            )
            place = f"{file}:{call.lineno}"
            if is_seeding:
                seed = _constant(call.args[0] if call.args else keywords.get("seed"), tree)
                if _is_fixed(seed):
                    yield f"{place} calls {function}({seed}). Give it {_THE_TRIALS_SEED}."
            elif function.endswith("TrainingArguments") and None not in keywords:  # no **options
                seed = _constant(keywords.get("seed", ast.Constant(42)), tree)
                if _is_fixed(seed):
                    yield f"{function} at {place} has the seed {seed}. Give it {_THE_TRIALS_SEED}."


def _constant(node: ast.AST | None, tree: ast.AST) -> Any:
    """The value of a literal, or of a name that its module assigns once, to a literal."""
    if isinstance(node, ast.Name):
        stores = [
            other
            for other in ast.walk(tree)
            if (isinstance(other, ast.Name) and other.id == node.id and _is_stored(other))
            or (isinstance(other, ast.arg) and other.arg == node.id)
        ]
        for statement in getattr(tree, "body", ()):
            if isinstance(statement, ast.Assign) and statement.targets == stores:
                node = statement.value
    return node.value if isinstance(node, ast.Constant) else None


def _is_stored(name: ast.Name) -> bool:
    return isinstance(name.ctx, ast.Store)


def _imported_names(tree: ast.AST) -> set[str]:
    """The top-level packages that a module imports, and the names that it takes from them."""
    names = _imported_packages(tree)
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            names.update(alias.name for alias in node.names)
    return names


def _imported_packages(tree: ast.AST) -> set[str]:
    modules = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            modules.append(node.module)
    return {module.partition(".")[0] for module in modules}


def _has_no_sign_of_chance(line: CommandLine, code: LocalCode, trees: dict[str, ast.AST]) -> bool:
    """Whether the program is a local Python script that imports and calls nothing random."""
    if line.script is None or not trees:
        return False
    local = {PurePath(part).stem for file in trees for part in PurePath(file).parts}
    harmless = sys.stdlib_module_names | _LIBRARIES_WITHOUT_CHANCE | local
    for file, tree in trees.items():
        if _SIGN_OF_CHANCE.search(code.files[file]) or _imported_packages(tree) - harmless:
            return False
    return True
