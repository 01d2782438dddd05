"""`trialwatch check`: makes the checks that a launch would, and prints the settings as understood.

It imports the objective, but trains nothing and writes nothing. It imports a database driver only
if there is a stored study to compare the file with.
"""

import io
import re
import sys
from argparse import Namespace
from contextlib import closing, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.nodes import MappingNode, ScalarNode
from ruamel.yaml.representer import SafeRepresenter

from trialwatch._config.study_file import Definition, StudyFile
from trialwatch._core.errors import DatabaseError
from trialwatch._core.masking import MaskedStream
from trialwatch._core.secrets import without_secrets
from trialwatch._core.text import escaped, printable
from trialwatch._launch.dask.cluster import check_cluster
from trialwatch._launch.resources import gpu_shares
from trialwatch._objectives.prepare import prepare
from trialwatch._study.locate import earlier_studies, load

# A name, a path or `file.py:function`. Other strings are quoted, to show where they end.
_BARE_WORD = re.compile(r"[A-Za-z_/][\w./-]*(:\w+)?")


def check(arguments: Namespace) -> int:
    study = load(arguments.study, arguments.overrides)
    definition = _import_objective(study)
    # Each of these raises `InputError` for what a launch would refuse.
    if study.settings.cluster:
        check_cluster(study)
    else:
        gpu_shares(study, study.settings.workers)
    if study.settings.warm_start:
        earlier_studies(study)
    for warning in definition.remarks + _compare_with_stored_study(study, definition):
        print(printable(warning), file=sys.stderr)

    print(settings_yaml(study.as_understood() | {"space": definition.space}), end="")
    if definition.example:
        print(f"# For example: {printable(definition.example)}")
    return 0


def _import_objective(study: StudyFile) -> Definition:
    """Import and check the objective. What its module prints goes to standard error, masked."""
    typed_argv = sys.argv
    sys.argv = sys.argv[:1]  # as in a worker, should the module parse arguments
    stream = MaskedStream(sys.stderr)
    try:
        with redirect_stdout(stream), redirect_stderr(stream):
            return prepare(study).definition
    finally:
        sys.argv = typed_argv


def _compare_with_stored_study(study: StudyFile, definition: Definition) -> list[str]:
    """The warnings that going on with the stored study would give. Raises if it cannot go on."""
    if isinstance(study.location, Path) and not study.location.exists():
        return []

    from trialwatch._storage.database import Database
    from trialwatch._study.changes import CurrentSetup
    from trialwatch._study.code.fingerprint import fingerprint
    from trialwatch._study.open import check_stored

    try:
        with closing(Database(study.location)) as database:
            return check_stored(CurrentSetup(study, definition, fingerprint(study)), database)
    except DatabaseError as error:  # a file is often checked where the server is out of reach
        return [f"The file is not compared with the stored study. {error}"]


def settings_yaml(settings: dict[str, Any]) -> str:
    """Settings as YAML, with one line for each of them and for each parameter of the space."""
    document = _Block(settings)
    document["space"] = _Block(settings["space"])
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _Representer
    yaml.default_flow_style = True
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.width = sys.maxsize
    text = io.StringIO()
    yaml.dump(document, text)
    return escaped(text.getvalue(), keep="\n")


class _Block(dict[str, Any]):
    """A mapping that is written with a line for each key, instead of in braces."""


class _Representer(SafeRepresenter):
    """Tells ruamel.yaml the style of blocks and strings, and to write no anchors."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_block(self, block: _Block) -> MappingNode:
        return self.represent_mapping("tag:yaml.org,2002:map", block, flow_style=False)

    def represent_text(self, text: str) -> ScalarNode:
        text = without_secrets(text)
        style = None if _BARE_WORD.fullmatch(text) else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=style)


_Representer.add_representer(_Block, _Representer.represent_block)
_Representer.add_representer(str, _Representer.represent_text)
