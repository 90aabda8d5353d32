"""Judging ops one by one."""

from __future__ import annotations

from typing import Callable, Iterator

import numpy as np

from .errors import SetupError
from .interpreter import Backend, InterpreterSession
from .model import Model, Tensor
from .session import Session
from .tolerances import errors_in_steps, step_size

_WINDOW_BYTES = 32 << 20


def _windows(model: Model) -> Iterator[list[int]]:
    """Runs of ops whose results fit in a small board's memory together."""
    window: list[int] = []
    size = 0
    for index in model.live_operators:
        for tensor in (model.tensors[output] for output in model.operators[index].outputs):
            if not tensor.dtype:
                raise SetupError(f"the tensor {tensor.name!r} is not numeric")
            size += tensor.nbytes
        window.append(index)
        if size >= _WINDOW_BYTES:
            yield window
            window, size = [], 0
    if window:
        yield window


def _dither(values: np.ndarray) -> np.ndarray:
    """Move each value by up to one step of the 8 bits that it is given at run time."""
    step = np.abs(values).max(initial=0) / 127
    return np.asarray(
        values + np.random.RandomState(0).uniform(-1, 1, values.shape) * step, values.dtype
    )


def op_errors(
    model: Model,
    tested: Model,
    open_device: Callable[[Model], Session],
    judge: Backend,
    feeds: list[np.ndarray],
) -> Iterator[tuple[int, Tensor, float]]:
    """Each op's largest error in steps, given the very inputs that it had on the device.

    The device runs the model with inner tensors as outputs, which works through any delegate.
    The judge then repeats each op on those tensors, so rounding does not accumulate.
    """
    graph_inputs = [port.tensor.index for port in model.inputs]
    for window in _windows(model):
        results = [index for op in window for index in model.operators[op].outputs]
        read = sorted(model.activations & {i for op in window for i in model.operators[op].inputs})
        exposed = sorted({*results, *read} - {*graph_inputs})
        traced = tested.cut(model.ancestors(exposed, graph_inputs), graph_inputs, exposed)
        values = dict(zip(graph_inputs + exposed, feeds + open_device(traced).run(feeds)))
        weights = {i for op in window for i in model.operators[op].inputs} - model.activations
        apart = model.cut(model.ancestors(weights, []) + window, read, results)
        session = InterpreterSession(apart, judge)
        correct = dict(zip(results, session.run([values[i] for i in read])))
        dynamic = {index for op in window for index in model.dynamic_inputs(op)}
        if dynamic:
            moved = [_dither(values[i]) if i in dynamic else values[i] for i in read]
            dithered = dict(zip(results, session.run(moved)))
        for op in window:
            for index in model.operators[op].outputs:
                tensor, step = model.tensors[index], 0.0
                if model.dynamic_inputs(op):
                    # Kernels round such an op's input in different ways, all of them correct.
                    change = float(np.abs(dithered[index] - correct[index]).max(initial=0))
                    step = max(step_size(0, correct[index]), change)
                errors = errors_in_steps(tensor, step, values[index], correct[index])
                yield op, tensor, float(errors.max(initial=0))
