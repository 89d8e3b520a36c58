"""Refuses untested releases of the trainers, which we extend through their private methods.

Another release could bypass one of those methods, and then save or resume wrongly with no error.
The extras in pyproject.toml require the same releases, but users need not install the extras.
"""

from types import ModuleType

from headrace._base._errors import UsageError

SUPPORTED = {"transformers": ">=5.27,<5.28", "accelerate": ">=1.16,<2", "lightning": ">=2.6"}


def check_release(module: ModuleType, listed_as: str | None = None) -> None:
    from packaging.specifiers import SpecifierSet  # which each of these packages requires

    package = module.__name__.partition(".")[0]
    wanted = SUPPORTED[listed_as or package]
    if not SpecifierSet(wanted).contains(module.__version__, prereleases=True):
        raise UsageError(
            f"headrace does not work with {package} {module.__version__}; "
            f'run `pip install "{package}{wanted}"`'
        )
