import tomllib

import pytest
from packaging.requirements import Requirement

from tests.support import ROOT


@pytest.mark.parametrize(
    ("name", "broken"),
    [
        ("safetensors", "0.4.3"),
        ("lightning-utilities", "0.11.0"),
        ("lightning-utilities", "0.11.2"),
    ],
)
def test_versions_that_cannot_load_a_suite_or_import_are_not_allowed(name, broken):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    allowed = {each.name: each.specifier for each in map(Requirement, project["dependencies"])}
    assert broken not in allowed[name]
