"""Refuses releases of the trainers that are older than any we have tested.

We extend the trainers through their private methods. An older release could bypass one of those,
and then save or resume wrongly with no error. The extras in pyproject.toml require the same
releases, but users need not install the extras.
"""

from types import ModuleType

from headrace._base._errors import UsageError

SUPPORTED = {"transformers": ">=4.57", "accelerate": ">=1.12", "lightning": ">=2.6"}


def check_release(module: ModuleType, listed_as: str | None = None) -> None:
    from packaging.specifiers import SpecifierSet  # which each of these packages requires

    package = module.__name__.partition(".")[0]
    wanted = SUPPORTED[listed_as or package]
    if not SpecifierSet(wanted).contains(module.__version__, prereleases=True):
        raise UsageError(
            f"headrace does not work with {package} {module.__version__}; "
            f'run `pip install "{package}{wanted}"`'
        )
