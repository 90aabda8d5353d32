"""ONNX's own operator tests, for every op that has a converter."""

import warnings

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

from npubridge.errors import ConversionError
from npubridge.frontend.registry import converters
from tests.converters.onnx.cases import run_file

# Words in the names of the cases that may be refused.
REFUSALS = (
    # TFLite has no such kernel, or the result's shape or meaning depends on the input's values.
    "bicubic", "training", "nonzero", "range",
    "elements_mean", "scatternd_mean", "mod_float_edge_cases",
    # Types and scales that TFLite lacks.
    "float8", "float4", "int4", "int2", "e4m3", "e5m2", "int16", "blocked", "quantizelinear_axis",
    # The form of Scan that opset 9 replaced.
    "test_scan_sum",
    # ONNX Runtime disagrees with the expected values.
    "dilations_large_count_include_pad_is_1_ceil_mode_is_true",
    "maxunpool_export_with_output_shape",
)  # fmt: skip


def float_cases():
    """The first operand is the model's input, and the others are its weights."""
    known = {converter.op_type for converter in converters() if converter.framework == "onnx"}
    known -= {"Bernoulli"}  # its expected values are one draw
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    for case in cases:
        graph, (inputs, outputs) = case.model.graph, case.data_sets[0]
        plain = all(isinstance(x, np.ndarray | np.generic) for x in (*inputs, *outputs))
        if not (plain and inputs and len(graph.node) == 1 and graph.node[0].op_type in known):
            continue
        if inputs[0].dtype == np.float32 and all(x.size for x in (inputs[0], *outputs)):
            for value, array in zip(graph.input[1:], inputs[1:], strict=True):
                graph.initializer.append(onnx.numpy_helper.from_array(np.array(array), value.name))
            yield case.name, case.model, {graph.input[0].name: np.array(inputs[0])}, outputs


def test_every_case_is_right_or_a_known_refusal():
    right, failures = 0, []
    for name, model, feeds, outputs in float_cases():
        try:
            results = run_file(model, feeds)
        except ConversionError as error:
            if not any(word in name.lower() for word in REFUSALS):
                failures.append(f"{name}: {error}")
            continue
        if all(
            got.shape == wanted.shape
            and np.allclose(got, wanted.astype(float), rtol=4e-3, atol=1e-4, equal_nan=True)
            for got, wanted in zip(results, outputs, strict=True)
        ):
            right += 1
        else:
            failures.append(f"{name}: other values")
    assert not failures
    assert right > 600
