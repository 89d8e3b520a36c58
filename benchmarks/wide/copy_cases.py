"""Cases of `copy`, `offload`, `reload`, `concat` and `split`, for any library."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

import headrace as hr
from benchmarks.wide.case import KIB, MIB, Calls, Case, Inputs
from benchmarks.wide.library import Library

Wrap = Callable[[np.ndarray], Any]
Draw = Callable[[Inputs, Wrap], Any]


def _image_batch(inputs: Inputs, wrap: Wrap) -> Any:
    """Channels last, seen as channels first."""
    side = inputs.between(160, 256)
    batch = wrap(inputs.array(inputs.size(64), side * side, 3))
    return batch.swapaxes(1, 2) if hasattr(batch, "swapaxes") else batch.transpose([0, 2, 1])


def _columns(inputs: Inputs, wrap: Wrap) -> list[Any]:
    rows = inputs.size(inputs.between(100_000, 200_000))
    return [wrap(inputs.array(rows, inputs.between(1, 8))) for _ in range(16)]


def _many_small(inputs: Inputs, wrap: Wrap) -> list[Any]:
    return [wrap(inputs.array(KIB // 4)) for _ in range(inputs.size(1000))]


def large_pieces(inputs: Inputs, wrap: Wrap) -> list[Any]:
    return [wrap(inputs.array(inputs.size(512 * KIB) // 4)) for _ in range(200)]


TENSORS: dict[str, Draw] = {
    "1 KiB": lambda i, wrap: wrap(i.array(KIB // 4)),
    "64 KiB": lambda i, wrap: wrap(i.matrix(64 * KIB)),
    "2 MiB": lambda i, wrap: wrap(i.matrix(2 * MIB)),
    "64 MiB": lambda i, wrap: wrap(i.matrix(i.size(64 * MIB))),
    "16 KiB, transposed": lambda i, wrap: wrap(i.matrix(16 * KIB)).T,
    "64 MiB, transposed": lambda i, wrap: wrap(i.matrix(i.size(64 * MIB))).T,
    "16 MiB, every other column": lambda i, wrap: wrap(i.matrix(i.size(32 * MIB)))[:, ::2],
    "16 MiB, a slice of columns": lambda i, wrap: wrap(i.matrix(i.size(16 * MIB)))[:, 3:-5],
    "images, channels last": _image_batch,
}
LISTS: dict[str, Draw] = {
    "1,000 x 1 KiB": _many_small,
    "300 mixed tensors": lambda i, wrap: [wrap(each) for each in i.mixed(i.size(300))],
}
# The pieces, and the axis that joins them.
PIECES: dict[str, tuple[Draw, int]] = {
    "4 small tensors": (lambda i, wrap: [wrap(i.array(i.between(2, 8), 64)) for _ in range(4)], 0),
    "1,000 x 1 KiB": (_many_small, 0),
    "200 x 512 KiB": (large_pieces, 0),
    "narrow columns": (_columns, 1),
    "100 mixed widths": (
        lambda i, wrap: [wrap(i.array(i.size(512), i.between(1, 1024))) for _ in range(100)],
        1,
    ),
    "8 transposed pieces": (
        lambda i, wrap: [wrap(i.array(i.size(1024), i.between(256, 1024))).T for _ in range(8)],
        0,
    ),
}


def cases(library: Library, targets: Mapping[str, float]) -> Iterator[Case]:
    """`targets` has those that are not the usual one, by a case's name without the library's."""

    def case(name: str, peer: str, prepare: Callable[..., Calls], *arguments: Any) -> Case:
        bound = partial(prepare, library, *arguments)
        return Case(f"{library.name}: {name}", peer, bound, targets.get(name))

    for name, draw in (TENSORS | LISTS).items():
        yield case(f"copy of {name}", "its copy", _copy, draw)
    for name in ("1 KiB", "64 MiB", *LISTS):
        yield case(f"offload of {name}", "its clone", _offload, (TENSORS | LISTS)[name])
    yield case("reload of 1 KiB into out", "its copy", _reload, TENSORS["1 KiB"])
    for name, (draw, axis) in PIECES.items():
        yield case(f"concat of {name}", "its concat", concat, draw, axis)
        yield case(f"split of {name}", "its split and copy", _split, draw, axis)
    for name in ("4 small tensors", "200 x 512 KiB"):
        yield case(f"concat of {name} into new memory", "its concat", _new_concat, *PIECES[name])


def _into(
    library: Library, outs: list[Any], ours: Callable[[], Any], peer: Callable[[], Any]
) -> Calls:
    """Both sides write to the same memory, so neither has the better pages."""
    return Calls(ours, peer, lambda: [library.clear(out) for out in outs], lambda _: outs)


def _copy(library: Library, draw: Draw, inputs: Inputs) -> Calls:
    src = draw(inputs, library.tensor)
    is_list = isinstance(src, list)
    outs = [library.clone(each) for each in (src if is_list else [src])]
    dst, copy = (outs, library.copy_all) if is_list else (outs[0], library.copy)
    return _into(library, outs, lambda: hr.copy(dst, src).wait(), lambda: copy(dst, src))


def _offload(library: Library, draw: Draw, inputs: Inputs) -> Calls:
    src, clone = draw(inputs, library.tensor), library.clone
    peer = (lambda: list(map(clone, src))) if isinstance(src, list) else (lambda: clone(src))
    return Calls(lambda: hr.offload(src).result(), peer)


def _reload(library: Library, draw: Draw, inputs: Inputs) -> Calls:
    src, copy = draw(inputs, library.tensor), library.copy
    out = library.clone(src)
    return _into(library, [out], lambda: hr.reload(src, "cpu", out).wait(), lambda: copy(out, src))


def concat(library: Library, draw: Draw, axis: int, inputs: Inputs) -> Calls:
    pieces, join = draw(inputs, library.tensor), library.concat
    out = library.clone(join(pieces, axis))
    return _into(
        library,
        [out],
        lambda: hr.concat(pieces, axis, out).wait(),
        lambda: join(pieces, axis, out=out),
    )


def _new_concat(library: Library, draw: Draw, axis: int, inputs: Inputs) -> Calls:
    pieces, join = draw(inputs, library.tensor), library.concat
    return Calls(lambda: hr.concat(pieces, axis).result(), lambda: join(pieces, axis))


def _split(library: Library, draw: Draw, axis: int, inputs: Inputs) -> Calls:
    outs, split = draw(inputs, library.tensor), library.split
    whole, sizes = library.clone(library.concat(outs, axis)), [out.shape[axis] for out in outs]
    return _into(
        library,
        outs,
        lambda: hr.split(whole, outs, axis).wait(),
        lambda: split(whole, sizes, axis, outs),
    )
