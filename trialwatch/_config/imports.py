"""Finds what `file.py:name` or `package.module:name` names, and checks its options."""

import importlib
import importlib.util
import inspect
import re
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from trialwatch._config import packing
from trialwatch._config.document import Keys
from trialwatch._config.study_file import StudyFile
from trialwatch._core.errors import Abort, InputError
from trialwatch._core.serialization import as_text
from trialwatch._core.text import did_you_mean

_SIMPLE = {"int": (int,), "float": (int, float), "bool": (bool,), "str": (str,)}
_importing: list[Path] = []


class _SearchReached(Abort):
    """The file that is being imported went on to start the search itself."""


def stop_if_importing() -> None:
    """Lets a script with no main guard name itself as the objective."""
    if _importing:
        raise _SearchReached


def resolve(reference: Any, study: StudyFile, keys: Keys) -> Any:
    if not isinstance(reference, str):
        return reference
    where, _, name = (part.strip() for part in reference.rpartition(":"))
    found: Any = _module(where, study, keys)
    for attribute in name.split("."):
        if not hasattr(found, attribute):
            known = [n for n, v in vars(found).items() if callable(v) and not n.startswith("_")]
            study.document.refuse(
                keys, f"{where} has no '{name}'. {did_you_mean(attribute, known)}"
            )
        found = getattr(found, attribute)
    return found


def construct(kind: Any, options: dict[str, Any], study: StudyFile, keys: Keys) -> Any:
    """`kind(**options)`, with a wrong option refused at its own line."""
    accepted = options_of(kind)
    takes_any = any(p.kind == p.VAR_KEYWORD for p in accepted.values())
    for option, value in options.items():
        if option not in accepted and not takes_any:
            hint = did_you_mean(option, accepted) or "It takes none."
            study.document.refuse((*keys, option), f"{kind.__name__} has no such option. {hint}")
        if option in accepted and (wanted := _misfit(accepted[option].annotation, value)):
            study.document.refuse((*keys, option), f"it must be {wanted}, not {as_text(value)}.")
    try:
        return kind(**options)
    except Exception as error:
        in_their_code = not kind.__module__.startswith(("optuna.", "trialwatch."))
        if in_their_code and error.__traceback__ and error.__traceback__.tb_next:
            raise _their_error(study, keys, f"{kind.__name__} raised an error", error) from None
        study.document.refuse(keys, f"{kind.__name__}: {error}")


def options_of(kind: Any) -> dict[str, inspect.Parameter]:
    """With those of its bases, where it passes `**options` on."""
    found = dict(inspect.signature(kind).parameters)
    passes_on = any(p.kind == p.VAR_KEYWORD for p in found.values())
    for base in kind.__mro__[1:-1] if passes_on and isinstance(kind, type) else ():
        if "__init__" in vars(base):
            found = dict(inspect.signature(base).parameters) | found
    return found


def kinds_in(annotation: Any) -> set[str]:
    """The outermost types that an annotation allows, by name: it is often only text."""
    if annotation is inspect.Parameter.empty:
        return set()
    text = annotation.__name__ if isinstance(annotation, type) else str(annotation)
    text = re.sub(r"^(?:typing\.)?(?:Optional|Union)\[(.*)\]$", r"\1", text)
    while (outer := re.sub(r"\[[^\[\]]*\]", "", text)) != text:
        text = outer
    names = {part.strip(" '\"").rpartition(".")[2] for part in re.split("[|,]", text)}
    return {"None" if name == "NoneType" else name for name in names}


def _misfit(annotation: Any, value: Any) -> str | None:
    """The annotation, if it is a simple one and the value does not fit it."""
    parts = sorted(kinds_in(annotation), key=lambda name: (name == "None", name))
    if not parts or not set(parts) <= {*_SIMPLE, "None"}:
        return None
    allowed = [kind for part in parts for kind in _SIMPLE.get(part, (type(None),))]
    return None if type(value) in allowed else " or ".join(parts)


def _module(where: str, study: StudyFile, keys: Keys) -> ModuleType:
    is_file = where.endswith(".py")
    path = packing.here(study.source_path(where))
    if is_file and not path.is_file():
        hint = did_you_mean(path.name, sorted(file.name for file in path.parent.glob("*.py")))
        study.document.refuse(keys, f"there is no file {path}. {hint}")
    if not is_file and not re.fullmatch(r"\w+(\.\w+)*", where):
        study.document.refuse(keys, f"'{where}' is neither a .py file nor a module's name.")
    for folder in [*map(packing.here, (Path.cwd(), study.folder)), *[path.parent] * is_file]:
        if str(folder) not in sys.path:
            sys.path.insert(0, str(folder))
    # No __pycache__: a study that is only checked, or is refused, writes nothing.
    caching, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    _importing.append(path)
    try:
        return _import_file(path) if is_file else importlib.import_module(where)
    except (Exception, SystemExit) as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name
        if missing and not is_file and f"{where}.".startswith(f"{missing}."):
            beside = [file.stem for file in study.folder.glob("*.py")]
            study.document.refuse(
                keys, f"there is no module {where}. {did_you_mean(where, beside)}"
            )
        raise _their_error(study, keys, f"importing {where} raised an error", error) from None
    finally:
        _importing.pop()
        sys.dont_write_bytecode = caching


def _import_file(path: Path) -> ModuleType:
    name = path.stem  # its natural name, so that pickle and spawned loaders find it
    while name in sys.modules or name in sys.stdlib_module_names:
        file = getattr(sys.modules.get(name), "__file__", None)
        if file and Path(file).resolve() == path:
            return sys.modules[name]
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except _SearchReached:
        import cloudpickle

        cloudpickle.register_pickle_by_value(module)  # importing it again would start a search
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _their_error(study: StudyFile, keys: Keys, what: str, error: BaseException) -> InputError:
    trace = traceback.TracebackException.from_exception(error)
    trace.stack[:] = [
        frame
        for frame in trace.stack
        if frame.filename != __file__ and "importlib" not in frame.filename
    ]
    return InputError(f"{study.document.describe(keys, what)}:\n{''.join(trace.format())}".rstrip())


def instance(thing: Any, options: dict[str, Any], base: type, study: StudyFile, keys: Keys) -> Any:
    """`thing` itself if it is a `base`, else what it builds from the options."""
    if isinstance(thing, base) and not options:
        return thing
    wrong_class = isinstance(thing, type) and not issubclass(thing, base)
    built = construct(thing, options, study, keys) if callable(thing) and not wrong_class else None
    if not isinstance(built, base):
        study.document.refuse(keys, f"it must name a subclass of {base.__name__}.")
    return built
