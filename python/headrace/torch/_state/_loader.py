"""The type handler for torchdata's StatefulDataLoader.

Creating one of its iterators draws from the global generator, or from the loader's own. Its
`state_dict` and a resume in mid-epoch would each create an iterator that an uninterrupted run does
not, so this handler avoids or undoes those draws.
"""

from typing import Any

import torch

from headrace._state._flatten import FlatEntry
from headrace._state._restore_plan import SavedEntry
from headrace._state._type_registry import Node
from headrace._state._unflatten import state_dict_node, unflatten_for_loader
from headrace.torch import _compat

_GENERATORS = "headrace_generators"


def is_loader(kind: type) -> bool:
    return issubclass(kind, torch.utils.data.DataLoader) and any(
        base.__name__ == "StatefulDataLoader" for base in kind.__mro__
    )


def _generators_of(loader: Any) -> list[torch.Generator | None]:
    found = (getattr(owner, "generator", None) for owner in (loader, loader.sampler))
    return [each if isinstance(each, torch.Generator) else None for each in found]


def flatten_loader(entry: FlatEntry, loader: Any, path: str) -> Node:
    started = _compat.loader_iterator(loader) is not None
    state = dict(loader.state_dict() if started else loader.next_iter_state or {})
    state[_GENERATORS] = [each and each.get_state() for each in _generators_of(loader)]
    return entry.flatten(state, path)


def fill_loader(entry: SavedEntry, node: Node, loader: Any, path: str) -> Any:
    state = unflatten_for_loader(entry, state_dict_node(node), None, path)
    # Any other key means that the loader had started.
    entry.depends_on_ranks |= state.keys() != {_GENERATORS}
    entry.plan.then(path, lambda: _load(loader, state))
    return loader


def _load(loader: Any, state: dict[str, Any]) -> None:
    for generator, saved in zip(_generators_of(loader), state.pop(_GENERATORS, []), strict=False):
        if generator is not None and saved is not None:
            generator.set_state(saved)
    vars(loader).pop(_compat.MAKE_ITERATOR, None)  # An earlier restore may have left its override.
    loader.next_iter_state = None
    loader.load_state_dict(state)
    if state:
        # The iterator is made later, since the program may still set the sampler's epoch.
        vars(loader)[_compat.MAKE_ITERATOR] = lambda: _resume_without_drawing(loader)


def _resume_without_drawing(loader: Any) -> Any:
    """Creates the loader's iterator, and undoes the random draws that this makes."""
    delattr(loader, _compat.MAKE_ITERATOR)
    generators = [torch.default_generator, *filter(None, [loader.generator])]
    states = [generator.get_state() for generator in generators]
    iterator = getattr(loader, _compat.MAKE_ITERATOR)()
    for generator, state in zip(generators, states, strict=True):
        generator.set_state(state)
    return iterator
