import runpy
import sys
import tomllib
from pathlib import Path

import pytest

import headrace as hr
from headrace._base import _version_check


@pytest.mark.parametrize(
    ("package", "version"),
    [
        ("transformers", "4.57.3"),
        ("transformers", "5.26.9"),
        ("transformers", "5.28.0.dev0"),
        ("accelerate", "1.15.0"),
    ],
)
def test_another_release_is_refused(monkeypatch, package, version):
    monkeypatch.setattr(sys.modules[package], "__version__", version)
    with pytest.raises(hr.UsageError, match=f"does not work with {package} {version}"):
        runpy.run_path(hr.transformers.__file__)


def test_the_extras_ask_for_the_supported_releases():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    supported = set(map("".join, _version_check.SUPPORTED.items()))
    assert supported <= {*extras["transformers"], *extras["lightning"]}
