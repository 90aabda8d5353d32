"""Models with masks, token ids and other values that are not activations, and their feeds."""

import numpy as np
from onnx import helper

from npubridge.result import run_real
from npubridge.tflite.runtime import Session
from tests.support import Net, oracle

LOWEST = float(np.finfo(np.float32).min)


class TypedNet(Net):
    """A Net whose inputs may have any type, and that draws its own feeds."""

    def __init__(self, opset=20, seed=0):
        super().__init__(opset, seed)
        self.draws = {}

    def drawn(self, draw, name=None):
        """An input whose values `draw` makes from a random generator."""
        name = self.input(*draw(np.random.default_rng(0)).shape, name=name)
        self.draws[name] = draw
        return name

    def padding(self, *shape, values=(False, True), name=None):
        """A mask for rows of random length. It has the second value where a row has data."""

        def draw(random):
            lengths = random.integers(1, shape[-1] + 1, (*shape[:-1], 1))
            return np.asarray(values)[(np.arange(shape[-1]) < lengths).astype(int)]

        return self.drawn(draw, name)

    def feeds(self, count, seed=1):
        random = np.random.default_rng(seed)
        return [{name: self._draw(name, random) for name in self.shapes} for _ in range(count)]

    def _draw(self, name, random):
        if name in self.draws:
            return self.draws[name](random)
        return random.normal(size=self.shapes[name]).astype(np.float32)

    def model(self, *outputs):
        model, (feed,) = super().model(*outputs), self.feeds(1)
        for x in model.graph.input:
            x.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(feed[x.name].dtype)
        return model


def runner(result, kernels):
    """Like `Result.run`, on LiteRT's "xnnpack" or "builtin" kernels."""
    report, session = result.report, Session(result.tflite, kernels)

    def turned(port, value, perm):
        return np.ascontiguousarray(value.transpose(perm)) if port.layout == "nhwc" else value

    def run(feed):
        inputs = [turned(port, feed[port.name], (0, 2, 3, 1)) for port in report.inputs]
        pairs = zip(report.outputs, run_real(session, report, inputs), strict=True)
        return {port.name: turned(port, value, (0, 3, 1, 2)) for port, value in pairs}

    return run


def unusual_feeds(feed):
    """Zeros, constants and values ten times the range. Integers stay valid as ids and masks."""

    def changed(change, other=np.copy):
        return {k: (change if v.dtype == np.float32 else other)(v) for k, v in feed.items()}

    return {
        "zeros": changed(np.zeros_like),
        "zeros, in integers too": changed(np.zeros_like, np.zeros_like),
        "ones": changed(np.ones_like),
        "negative constants": changed(lambda x: np.full_like(x, -2.5)),
        "tiny values": changed(lambda x: x / 1000),
        "ten times the range": changed(lambda x: np.maximum(x, LOWEST / 16) * 10),
    }


def assert_stays_finite(result, model, feed):
    """No file may abort, or give NaN or infinity, on a feed on which its source does not."""
    feeds = unusual_feeds(feed)
    runs = {kernels: runner(result, kernels) for kernels in ("xnnpack", "builtin")}
    for (what, each), wanted in zip(feeds.items(), oracle(model, feeds.values()), strict=True):
        # A float16 port ends at 65504.
        sound = [name for name, value in wanted.items() if (np.abs(value) < 1e4).all()]
        for kernels, run in runs.items() if sound else ():
            got = run(each)
            for name in sound:
                assert np.isfinite(got[name]).all(), f"{name} on {what}, with {kernels} kernels"
