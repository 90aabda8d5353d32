"""Float results by numpy, from a graph that no rule has touched."""

import os
from collections.abc import Mapping, Sequence

import npubridge.converters  # noqa: F401  (registers the built-in converters)
from npubridge import plugins
from npubridge.frontend.readers import read_model
from npubridge.frontend.translate import Cut, translate
from npubridge.ir.interpret import interpret
from npubridge.ir.tensor import Array


def run_source(
    model: str | os.PathLike[str], feeds: Sequence[Mapping[str, Array]]
) -> list[dict[str, Array]]:
    """The outputs of an ONNX or Paddle model for each feed, in the source's axis order."""
    plugins.load_installed()
    shapes = {name: value.shape for name, value in feeds[0].items()}
    program = translate(read_model(model), Cut(shapes))
    return [interpret(program, feed) for feed in feeds]
