"""Small PyTorch modules, converted and compared with PyTorch on samples of their own."""

import numpy as np
import pytest

from npubridge import convert_subgraph

torch = pytest.importorskip("torch")


def net(forward, **parts):
    """A plain tensor among the parts becomes a buffer."""
    module = type("Net", (torch.nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        if type(part) is torch.Tensor:
            module.register_buffer(name, part)
        else:
            setattr(module, name, part)
    return module.eval()


def feeds(count, **makers):
    """A maker is a shape, or a function of the sample's number."""
    return [
        {name: how(n) if callable(how) else torch.randn(how) for name, how in makers.items()}
        for n in range(count)
    ]


def in_float(model, **arguments):
    return convert_subgraph(model, "xnnpack", precision="float32", effort="fast", **arguments)


def arrays(value):
    parts = torch.utils._pytree.tree_leaves(value)
    return [(torch.view_as_real(x) if x.is_complex() else x).detach().numpy() for x in parts]


def assert_same(model, source=None, state=None, atol=1e-4, **makers):
    """Convert on one sample. Then step the file and the model through four others."""
    first, *fresh = feeds(5, **makers)
    shapes = {name: x.shape for name, x in first.items()}
    result = in_float(model if source is None else source, calibration=[first], shapes=shapes)
    pairs = {port.name: port.state for port in result.report.inputs if port.state}
    state = state or {}
    assert set(pairs) == set(state)
    for feed in fresh:
        got = result.run(feed | state)
        state = {name: got.pop(after) for name, after in pairs.items()}
        with torch.no_grad():
            wanted = arrays(model(**{name: x.clone() for name, x in feed.items()}))
        for ours, theirs in zip(got.values(), wanted, strict=True):
            assert ours.shape == theirs.shape
            np.testing.assert_allclose(ours, theirs, atol=atol, rtol=1e-4)
    return result
