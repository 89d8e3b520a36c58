"""Translates between Paddle's places and streams and the runtime's devices and streams."""

import functools
from typing import Any

import paddle

from headrace import _native
from headrace._base._errors import DeviceError, UsageError
from headrace._runtime import _devices
from headrace.paddle import _compat
from headrace.paddle._compat import core

HOST = "cpu"


def _gpu() -> str:
    return "hip" if paddle.is_compiled_with_rocm() else "cuda"


def name_of(place: Any) -> str:
    """Returns our name for a tensor's place. Pinned memory counts as the host."""
    if place.is_cpu_place() or place.is_cuda_pinned_place() or place.is_xpu_pinned_place():
        return HOST
    if place.is_gpu_place():
        return f"{_gpu()}:{place.gpu_device_id()}"
    if place.is_xpu_place():
        return f"xpu:{place.xpu_device_id()}"
    if place.is_custom_place():
        return f"{place.custom_device_type()}:{place.custom_device_id()}"
    raise UsageError(f"{place} is not supported; use a CPU, GPU, XPU or custom place")


native = functools.cache(_devices.native)


def place_of(name: str) -> Any:
    if name == HOST:
        return core.CPUPlace()
    if not uses(name):  # Constructing a place that does not exist may end the process.
        raise UsageError(f"this build of Paddle has no device {name}")
    kind, _, index = name.partition(":")
    if kind in core.get_all_custom_device_type():
        return core.CustomPlace(kind, int(index))
    return (core.XPUPlace if kind == "xpu" else core.CUDAPlace)(int(index))


def has_pinned_memory(device: str) -> bool:
    """Whether Paddle has host memory that this device can copy to by itself."""
    return device.partition(":")[0] in {_gpu(), "xpu"}


def uses(device: str) -> bool:
    kind, _, index = device.partition(":")
    return int(index or 0) < _count(kind)


@functools.cache
def _count(kind: str) -> int:
    if kind in core.get_all_custom_device_type():
        return int(core.get_custom_device_count(kind))
    if kind == "xpu" and paddle.is_compiled_with_xpu():
        return int(core.get_xpu_device_count())
    if kind == _gpu() and paddle.is_compiled_with_cuda():
        return int(core.get_cuda_device_count())
    return 0


def current() -> str:
    return device_name(paddle.get_device())


def device_name(device: Any) -> str:
    """Returns our name for a place, or for a device name in Paddle's spelling or ours.

    A name with no index, such as "gpu", takes the current device's index.
    """
    if isinstance(device, str):
        kind, _, index = device.partition(":")
        if kind != HOST and not index:
            current_kind, _, current_index = paddle.get_device().partition(":")
            index = current_index if _our_kind(current_kind) == _our_kind(kind) else "0"
        return native(f"{_our_kind(kind)}:{index}" if index else kind).name
    place = core.Place()
    try:
        place.set_place(device)
    except TypeError as error:
        raise UsageError(
            f"{device!r} is not a device; pass a Paddle place, or a name such as 'gpu:0'"
        ) from error
    return native(name_of(place)).name


def _our_kind(kind: str) -> str:
    return _gpu() if kind in {"gpu", "dcu", "cuda"} else kind


@functools.cache
def _borrowed(device: str, handle: int) -> _native.Stream:
    return _native.Stream.borrow(native(device), handle)


def borrow(stream: Any) -> _native.Stream | None:
    if not isinstance(stream, paddle.device.Stream):
        return None
    return _borrowed(device_name(stream.device), _compat.stream_handle(stream) or 0)


def current_stream(device: str) -> _native.Stream:
    stream = paddle.device.current_stream(place_of(device))
    return _borrowed(device, _compat.stream_handle(stream) or 0)


def stream_in_use() -> Any:
    return None if current() == HOST else paddle.device.current_stream()


def devices_in_use() -> list[str]:
    """Returns only the current device, since Paddle does not say which others it has started."""
    if not _has_pinned_places():
        return []
    try:
        device = current()
    except DeviceError:  # Our back end cannot open the device.
        return []
    return [device] if has_pinned_memory(device) else []


@functools.cache
def _has_pinned_places() -> bool:
    return bool(paddle.is_compiled_with_cuda() or paddle.is_compiled_with_xpu())


def is_capturing() -> bool:
    return bool(paddle.is_compiled_with_cuda() and paddle.device.is_current_stream_capturing())
