"""Paddle inference models, legacy and PIR, read without Paddle.

Both formats yield the ops of PIR, by its names and in its operand order.
"""

from pathlib import Path

from npubridge.frontend.graph import Graph
from npubridge.frontend.readers.paddle.files import find_files, is_paddle_model
from npubridge.frontend.readers.paddle.legacy import read_legacy
from npubridge.frontend.readers.paddle.pir import read_pir
from npubridge.frontend.readers.paddle.quantized import use_real_values
from npubridge.frontend.readers.paddle.thresholds import recorded_scales

__all__ = ["is_paddle_model", "read_paddle"]


def read_paddle(path: Path) -> Graph:
    """Read a model, given its folder, either of its files, or their common prefix."""
    files = find_files(path)
    model = read_pir(files) if files.is_pir else read_legacy(files)
    use_real_values(model)
    graph = Graph(framework="paddle")
    for name, declaration in model.inputs.items():
        graph.input(name, declaration.shape, declaration.dtype)
    for name, array in model.weights.items():
        graph.constant(name, array)
    for node in model.nodes:
        graph.add(node)
    graph.output(*model.outputs)
    for name, scale in recorded_scales(model).items():
        graph.set_scale(name, scale)
    return graph
