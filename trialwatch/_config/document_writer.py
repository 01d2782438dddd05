"""Writes a study's settings as YAML that `document` reads back."""

import io
import re
import sys
from collections.abc import Mapping
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.nodes import MappingNode, ScalarNode
from ruamel.yaml.representer import SafeRepresenter

# A name, a path or `file.py:function`. Other strings are quoted, to show where they end.
_BARE_WORD = re.compile(r"[A-Za-z_/][\w./-]*(:\w+)?")


def settings_as_yaml(settings: Mapping[str, Any]) -> str:
    """Settings as YAML, with one line for each of them and for each parameter of the space."""
    document = _Block(settings)
    if settings.get("space"):
        document["space"] = _Block(settings["space"])
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _Representer
    yaml.default_flow_style = True
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.width = sys.maxsize
    text = io.StringIO()
    yaml.dump(document, text)
    return text.getvalue()


class _Block(dict[str, Any]):
    """A mapping that is written with a line for each key, instead of in braces."""


class _Representer(SafeRepresenter):
    """Tells ruamel.yaml the style of blocks and strings, and to write no anchors."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_block(self, block: _Block) -> MappingNode:
        return self.represent_mapping("tag:yaml.org,2002:map", block, flow_style=False)

    def represent_text(self, text: str) -> ScalarNode:
        style = None if _BARE_WORD.fullmatch(text) else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=style)


_Representer.add_representer(_Block, _Representer.represent_block)
_Representer.add_representer(str, _Representer.represent_text)
