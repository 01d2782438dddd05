import json

import jsonschema
import pytest
from ruamel.yaml import YAML

from tests.support import ROOT
from trialwatch._config.settings import json_schema

SCHEMA = json.loads((ROOT / "trialwatch/study.schema.json").read_text())
VALID = {"objective": "a.py:f", "direction": "max", "timeout": "2h", "pruner": {"name": "asha"}}


def test_the_published_schema_is_made_from_the_settings():
    assert json.loads(json_schema()) == SCHEMA, "run `make schema`"


def test_it_accepts_the_study_files():
    for study in [VALID, *map(YAML(typ="safe").load, (ROOT / "studies").glob("*.yaml"))]:
        jsonschema.validate(study, SCHEMA)


@pytest.mark.parametrize(
    "mistake",
    [
        {"trails": 3},
        {"trials": 0},
        {"workers": 0},
        {"direction": "up"},
        {"space": {"x": {"lo": 1}}},
    ],
)
def test_it_refuses_mistakes(mistake):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(VALID | mistake, SCHEMA)
