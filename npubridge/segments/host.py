"""A segment that ONNX Runtime runs."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from onnx import ModelProto

from npubridge.errors import ConversionError
from npubridge.frontend.readers import external_tensors
from npubridge.frontend.readers.onnx_tensors import element_type


class HostSegment:
    """`causes` says, by node name, why the host runs it."""

    def __init__(
        self, model: ModelProto, causes: Mapping[str, str], session_options: Any = None
    ) -> None:
        if any(external_tensors(model)):
            raise ConversionError(
                f"the host segment with {list(causes)} keeps tensors in other files, which are "
                "not read. Load the model with onnx.load and pass the ModelProto."
            )
        self.onnx = model.SerializeToString(deterministic=True)
        self.causes = dict(causes)
        self.inputs = tuple(value.name for value in model.graph.input)
        self.outputs = tuple(value.name for value in model.graph.output)
        self._session_options = session_options
        self._dtypes = {
            value.name: element_type(value.type.tensor_type.elem_type)
            for value in model.graph.input
            if value.type.HasField("tensor_type")
        }

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        # A .tflite file gives float32 where the source computes in another width.
        typed = {name: np.asarray(feeds[name], dtype) for name, dtype in self._dtypes.items()}
        try:
            results = self._session.run(None, {**feeds, **typed})
        except ConversionError:
            raise
        # ONNX Runtime's errors have no common base.
        except Exception as error:
            raise ConversionError(
                f"ONNX Runtime cannot run the host segment with {list(self.causes)}: {error}\n"
                "For a custom op, pass `session_options` with its library registered."
            ) from error
        return dict(zip(self.outputs, results, strict=True))

    @cached_property
    def _session(self) -> Any:
        try:
            import onnxruntime
        except ImportError as error:
            raise ConversionError(
                "running a host segment needs onnxruntime. Install npubridge[host]."
            ) from error
        return onnxruntime.InferenceSession(
            self.onnx, self._session_options, providers=["CPUExecutionProvider"]
        )
