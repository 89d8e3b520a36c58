"""Streams the state of one device's parameters through a ring of device memory."""

import collections
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from headrace import _native
from headrace.torch import _compat, _memory
from headrace.torch._offload import _host_state
from headrace.torch._offload._copies import Copy
from headrace.torch._offload._host_state import Slot

_LEAST_PIECE = 256  # This is in units of `min_bytes`.
_EXPECTED_STATE = 2  # A parameter's first step is expected to make this many tensors of its size.


@dataclass(eq=False)
class _Piece:
    parameters: Sequence[Tensor]
    homes: list[Tensor]  # These are its state's tensors on the host.
    offsets: list[int]
    fetch_after: int
    views: list[Tensor] = field(default_factory=list)  # These are the same tensors in the ring.
    fetch: Copy | None = None
    versions: list[int] = field(default_factory=list)

    def is_fetched_as(self, other: Self) -> bool:
        """Whether this piece's fetch has brought what `other` needs."""
        return (
            self.offsets == other.offsets
            and list(map(id, self.homes)) == list(map(id, other.homes))
            and self.versions == list(map(_compat.version_of, other.homes))
        )


class Ring:
    """The scheduler orders each fetch after the offload of the bytes that it overwrites."""

    def __init__(self, device: torch.device, size: int | None, min_bytes: int) -> None:
        self._device = device
        self._size = size
        self._min_bytes = min_bytes
        self._memory: torch.UntypedStorage | None = None
        self._names: set[Any] = set()  # These keys of a parameter's state have been offloaded.
        self._stateless: set[int] = set()  # The last step made no state for these parameters.
        self._ahead: list[_Piece] = []
        self._offloads: list[Copy] = []
        self._in_ring: list[Any] = []  # These states may have views of the ring in their slots.

    def settle(self) -> None:
        """Waits until the host has the state. That may now change, so it must be fetched again."""
        self._ahead = []
        for each in self._offloads:
            each.wait()
        self._offloads = []

    def adopt(self, state: Any) -> None:
        """Moves the large tensors of one parameter's state into pinned memory, from either side."""
        moved: dict[int, tuple[Tensor, Tensor]] = {}
        for name, slot in _host_state.tensor_slots(state):
            if _host_state.is_worth_moving(slot[0][slot[1]], self._min_bytes):
                piece = _host_state.piece_in(slot)
                if id(piece) not in moved and piece.is_cpu:
                    moved[id(piece)] = piece, self._home_for(piece)
                if id(piece) in moved:
                    self._names.add(name)
                    _host_state.put(slot, moved[id(piece)][1])
        if self._device.type != "cpu":
            self.take_back(state)

    def take_back(self, state: Any) -> None:
        """Offloads the large tensors of one parameter's state that are on the device."""
        if copy := self._offload([state], {})[0]:
            copy.wait()

    def step(
        self,
        parameters: Sequence[Tensor],
        states: dict[Any, Any],
        update: Callable[[Sequence[Tensor]], None],
    ) -> None:
        """Calls `update` for each piece of the parameters, with its state on the device."""
        # An interrupted step may have left state in the ring, which a fetch would overwrite.
        self._offload(self._in_ring, {})
        pieces = self._plan(parameters, states)
        for old, new in zip(self._ahead, pieces, strict=False):
            if not old.is_fetched_as(new):
                break
            new.views, new.fetch = old.views, old.fetch
        self._ahead = []
        self._offloads = [each for each in self._offloads if not each.has_succeeded()]

        waiting = collections.deque(pieces)
        # State that a step makes is outside the ring, and is freed two pieces later.
        outside: collections.deque[Copy] = collections.deque()
        for index, piece in enumerate(pieces):
            while waiting and waiting[0].fetch_after <= index:
                self._fetch(waiting.popleft())
            while len(outside) > 1:
                outside.popleft().join()
            if made := self._update(piece, states, update):
                outside.append(made)
        for each in outside:
            each.join()

        self._stateless = {id(p) for p in parameters if p.grad is not None and not states.get(p)}
        self._ahead = [each for each in self._plan(parameters, states) if each.fetch_after == 0]
        for piece in self._ahead:
            self._fetch(piece)

    def _plan(self, parameters: Sequence[Tensor], states: dict[Any, Any]) -> list[_Piece]:
        homes = [self._homes_in(states.get(each)) for each in parameters]
        sizes = [
            ([home.nbytes for home in own], 0 if states.get(each) else self._expected_bytes(each))
            for each, own in zip(parameters, homes, strict=True)
        ]
        pieces, size = _native.plan_state(sizes, self._size, _LEAST_PIECE * self._min_bytes)
        if any(homes) and (self._memory is None or self._memory.nbytes() < size):
            self.settle()
            self._memory = None  # The old ring is freed first.
            self._memory = torch.empty(
                size, dtype=torch.uint8, device=self._device
            ).untyped_storage()
        return [
            _Piece(
                parameters[each.begin : each.end],
                [home for own in homes[each.begin : each.end] for home in own],
                each.offsets,
                each.fetch_after,
            )
            for each in pieces
        ]

    def _expected_bytes(self, parameter: Tensor) -> int:
        if parameter.grad is None or id(parameter) in self._stateless:
            return 0
        piece = _memory.local(parameter)
        return int(_EXPECTED_STATE * piece.numel() * piece.itemsize)

    def _homes_in(self, state: Any) -> list[Tensor]:
        homes: dict[int, Tensor] = {}
        for name, slot in _host_state.tensor_slots(state):
            piece = _host_state.piece_in(slot)
            if not piece.is_cpu or _memory.unsupported_reason(piece):
                continue
            if not _is_home(piece):
                if name not in self._names or self._device.type == "cpu":
                    continue
                # The program has replaced offloaded state with a host tensor of its own.
                if not _host_state.is_worth_moving(slot[0][slot[1]], self._min_bytes):
                    _host_state.put(slot, piece.to(self._device))
                    continue
                _host_state.put(slot, piece := self._home_for(piece))
            homes[id(piece)] = piece
        return list(homes.values())

    def _home_for(self, tensor: Tensor) -> Tensor:
        return (
            tensor
            if _is_home(tensor)
            else _host_state.host_copy(tensor, tensor.dtype, self._device)
        )

    def _fetch(self, piece: _Piece) -> None:
        if piece.fetch is None and piece.homes:
            assert self._memory is not None
            places = zip(piece.homes, piece.offsets, strict=True)
            # Each gets its own storage, or a compiled step would take them for aliases.
            piece.views = [
                _host_state.laid_out_as(home, self._memory[at : at + home.nbytes])
                for home, at in places
            ]
            piece.versions = list(map(_compat.version_of, piece.homes))
            piece.fetch = Copy(piece.views, piece.homes, to_host=False)

    def _update(
        self, piece: _Piece, states: dict[Any, Any], update: Callable[[Sequence[Tensor]], None]
    ) -> Copy | None:
        """Returns the offload of the piece's state if some of that is outside the ring."""
        if piece.fetch is not None:
            piece.fetch.join()
        views = dict(zip(map(id, piece.homes), piece.views, strict=True))
        homes: dict[tuple[int, Any], Tensor] = {}
        self._in_ring = [states.get(each) for each in piece.parameters]
        for state in self._in_ring:
            for _, slot in _host_state.tensor_slots(state):
                if id(home := _host_state.piece_in(slot)) in views:
                    homes[id(slot[0]), slot[1]] = home
                    _host_state.put(slot, views[id(home)])
        try:
            update(piece.parameters)
        finally:
            copy, is_outside = self._offload([states.get(each) for each in piece.parameters], homes)
        self._in_ring = []
        return copy if is_outside else None

    def _offload(
        self, states: list[Any], homes: dict[tuple[int, Any], Tensor]
    ) -> tuple[Copy | None, bool]:
        """Starts to offload what is in the states now, into the slots' earlier homes if those fit.

        It also returns whether any of it is outside the ring.
        """
        moves: dict[int, tuple[Tensor, Tensor]] = {}
        taken: set[int] = set()
        is_outside = False
        try:
            for name, slot in (
                each for state in states for each in _host_state.tensor_slots(state)
            ):
                piece = _host_state.piece_in(slot)
                if id(piece) not in moves:
                    is_inside = self._holds(piece)
                    if not (is_inside or self._may_leave(slot)):
                        continue
                    if is_inside and not (piece.numel() and _host_state.is_dense(piece)):
                        _host_state.put(slot, piece.clone())
                        continue
                    home = homes.get((id(slot[0]), slot[1]))
                    if (
                        home is None
                        or id(home) in taken
                        or not _host_state.have_same_layout(home, piece)
                    ):
                        home = _host_state.new_home(piece, self._device)
                    is_outside |= not is_inside
                    taken.add(id(home))
                    moves[id(piece)] = piece, home
                self._names.add(name)
                _host_state.put(slot, moves[id(piece)][1])
        finally:  # If the pinned budget runs out, the slots so far already have their homes.
            sources, targets = ([move[end] for move in moves.values()] for end in (0, 1))
            copy = Copy(sources, targets, to_host=True) if moves else None
            self._offloads += [copy] if copy else []
        return copy, is_outside

    def _holds(self, tensor: Tensor) -> bool:
        if self._memory is None or _memory.unsupported_reason(tensor):
            return False
        offset = _compat.storage_address(tensor) - self._memory.data_ptr()
        return bool(0 <= offset < self._memory.nbytes())

    def _may_leave(self, slot: Slot) -> bool:
        """Whether the slot has a large tensor on the device that shares memory with no other."""
        piece = _host_state.piece_in(slot)
        if piece.device != self._device or not _host_state.is_worth_moving(
            slot[0][slot[1]], self._min_bytes
        ):
            return False
        storage = piece.untyped_storage()
        return (
            storage.nbytes() == piece.nbytes
            and _compat.storage_use_count(_compat.storage_id(storage)) == 2  # `storage` has one.
            and _compat.tensor_use_count(piece) == 1  # A gradient would have more.
            and _host_state.is_dense(piece)
            and not _is_home(piece)
        )


def _is_home(tensor: Tensor) -> bool:
    return _host_state.is_offloaded(tensor) and tensor.nbytes == tensor.untyped_storage().nbytes()
