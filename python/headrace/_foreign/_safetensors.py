"""Parses the header of a safetensors file."""

import json
import math

from headrace._base._errors import UsageError
from headrace._foreign._files import (
    MAX_JSON_BYTES,
    WIDTHS,
    File,
    Location,
    StoredTensor,
    parsing,
    row_major_strides,
    shape_of,
    whole_numbers,
)

LENGTH_BYTES = 8


def load(file: File, start: int = 0) -> dict[str, StoredTensor]:
    """Returns the tensors of the file, or of the safetensors that starts at an offset in it."""
    with parsing(file.path):
        length = int.from_bytes(file.read(start, LENGTH_BYTES), "little")
        if length > MAX_JSON_BYTES:
            raise ValueError(f"its header claims {length} bytes, of at most {MAX_JSON_BYTES}")
        header = json.loads(file.read(start + LENGTH_BYTES, length))
        header.pop("__metadata__", None)
        data = start + LENGTH_BYTES + length
        tensors, ranges = {}, []
        for name, facts in header.items():
            dtype, shape = facts["dtype"], shape_of(facts["shape"])
            if dtype == "F4" and shape[-1] % 2 == 0:
                dtype, shape = "F4X2", (*shape[:-1], shape[-1] // 2)
            if dtype not in WIDTHS:
                raise UsageError(f"in {file.path}, {name!r} has the unknown dtype {dtype!r}")
            begin, end = whole_numbers(facts["data_offsets"])
            if end - begin != math.prod(shape) * WIDTHS[dtype]:
                raise ValueError(f"{name!r} has {end - begin} bytes for {dtype}{list(shape)}")
            ranges.append((begin, end))
            location = Location(data + begin, row_major_strides(shape, WIDTHS[dtype]))
            tensors[name] = StoredTensor.whole(file, dtype, shape, location)
        covered = 0
        for begin, end in sorted(ranges):
            if begin != covered:
                raise ValueError("its tensors overlap, or leave a gap")
            covered = end
        if data + covered != file.size:
            raise ValueError(f"it has {file.size} bytes instead of {data + covered}")
        return tensors
