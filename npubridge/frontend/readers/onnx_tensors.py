"""ONNX tensors as numpy arrays: inline, sparse, or in a file beside the model."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

from npubridge import limits
from npubridge.errors import ConversionError
from npubridge.ir.emitter import check_size

# Types that share a byte between several elements.
_PACKED_BITS = {
    "int2": 2, "uint2": 2, "int4": 4, "uint4": 4,
    "float4_e2m1fn": 4, "float6_e2m3fn": 6, "float6_e3m2fn": 6,
}  # fmt: skip
_MAX_EXTERNAL_BYTES = 4 * limits.MAX_FILE_BYTES


def element_type(code: int) -> np.dtype[Any]:
    try:
        return np.dtype(helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise ConversionError(
            f"{code} is no element type that the onnx package knows. "
            "Upgrade the package, or export the model again."
        ) from None


class TensorReader:
    """`path` is the model's file, where it came from one."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        # Elements and bytes that the model's own file does not bound.
        self._sparse_elements = 0
        self._external_bytes = 0
        self._mapped: dict[Path, NDArray[np.uint8]] = {}

    def read(self, tensor: TensorProto | SparseTensorProto) -> NDArray[Any]:
        """Wide and half floats become float32 here, so that no weight is held twice."""
        name = tensor.name if isinstance(tensor, TensorProto) else tensor.values.name
        try:
            array = self._dense(tensor) if isinstance(tensor, TensorProto) else self._sparse(tensor)
        except ConversionError as error:
            raise ConversionError(f"tensor {name!r}: {error}") from error
        except (ValueError, TypeError, IndexError, OverflowError) as error:
            raise ConversionError(
                f"tensor {name!r} is damaged: {error}. Download or export the model again."
            ) from error
        except MemoryError as error:
            raise ConversionError(
                f"tensor {name!r} does not fit into memory. Export the model in parts."
            ) from error
        if array.dtype.name in ("float16", "bfloat16", "float64"):
            with np.errstate(all="ignore"):
                return array.astype(np.float32)
        return array

    def _dense(self, tensor: TensorProto) -> NDArray[Any]:
        shape, dtype = _shape(tensor.dims), element_type(tensor.data_type)
        if tensor.data_location != TensorProto.EXTERNAL:
            return numpy_helper.to_array(tensor)
        bits = _PACKED_BITS.get(dtype.name, 8 * dtype.itemsize)
        content = self._external(tensor, (math.prod(shape) * bits + 7) // 8)
        if dtype.name not in _PACKED_BITS:
            return np.require(content.view(dtype), requirements="A").reshape(shape)
        inline = TensorProto(dims=shape, data_type=tensor.data_type, raw_data=content.tobytes())
        return numpy_helper.to_array(inline)

    def _sparse(self, tensor: SparseTensorProto) -> NDArray[Any]:
        shape = _shape(tensor.dims)
        check_size(shape)
        self._sparse_elements += math.prod(shape)
        check_size([self._sparse_elements], limits.MAX_FOLDED_TOTAL)
        values, indices = self._dense(tensor.values), self._dense(tensor.indices)
        # Indices are either flat positions or one row of coordinates for each value.
        places = tuple(indices.T) if indices.ndim == 2 else np.unravel_index(indices, shape)
        dense = np.zeros(shape, values.dtype)
        dense.reshape(-1)[np.ravel_multi_index(places, shape)] = values
        return dense

    def _external(self, tensor: TensorProto, size: int) -> NDArray[np.uint8]:
        """The bytes are mapped, so the system reads them when they are needed and can drop them."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        file = self._beside_model(entries.get("location", ""))
        offset = int(entries.get("offset", 0))
        if offset < 0 or int(entries.get("length", size)) != size:
            raise ValueError(f"its place in {file} does not match its {size:,} bytes")
        self._external_bytes += size
        if self._external_bytes > _MAX_EXTERNAL_BYTES:
            raise ConversionError(
                f"with its data in {file}, the weights pass {_MAX_EXTERNAL_BYTES:,} bytes, which "
                "no .tflite file could hold even in 8 bits. Export the model in parts."
            )
        try:
            if not file.is_file():
                raise ConversionError(
                    f"its data file {file} is missing. Copy it there along with the model."
                )
            if (found := file.stat().st_size) < offset + size:
                raise ConversionError(
                    f"its data ends at byte {offset + size:,} of {file}, which has only "
                    f"{found:,}. Copy that file again, or run `git lfs pull`."
                )
            if file not in self._mapped:
                whole = np.memmap(file, np.uint8, "r") if found else np.empty(0, np.uint8)
                self._mapped[file] = np.asarray(whole)
            return self._mapped[file][offset : offset + size]
        except OSError as error:
            raise ConversionError(
                f"its data file {file} cannot be read: {error.strerror}. Check that file."
            ) from error

    def _beside_model(self, location: str) -> Path:
        if self._path is None:
            raise ConversionError(
                f"its data is in the file {location!r}, and a ModelProto does not say in which "
                "folder. Pass the model's path, or load the model with its external data."
            )
        file = self._path.parent / location
        # Download caches link both the model and its data into one folder of blobs.
        homes = os.path.realpath(self._path.parent), Path(os.path.realpath(self._path)).parent
        if not any(Path(os.path.realpath(file)).is_relative_to(home) for home in homes):
            raise ConversionError(
                f"its data file {location!r} lies outside the model's folder, and is not read. "
                "Save the model with its data beside it."
            )
        return file


def _shape(dims: Sequence[int]) -> tuple[int, ...]:
    if min(dims, default=0) < 0:
        raise ValueError(f"its shape is {list(dims)}")
    check_size(dims, limits.MAX_ELEMENTS)
    return tuple(dims)
