"""Exported PyTorch programs."""

import subprocess
import sys

import numpy as np
import pytest

from npubridge import convert_subgraph


def test_torch_is_not_imported_for_other_models():
    script = "import sys, npubridge.frontend.readers; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_an_exported_program_is_read_and_left_as_it_is():
    torch = pytest.importorskip("torch")
    pytest.importorskip("onnxscript")
    nn = torch.nn
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.GELU(), nn.Flatten()).eval()
    x = torch.randn(1, 3, 5, 6, generator=torch.Generator().manual_seed(0))
    exported = torch.export.export(model, (x,))
    before = str(exported)

    result = convert_subgraph(exported, "xnnpack", precision="float32")

    (got,) = result.run({result.report.inputs[0].name: x}).values()
    np.testing.assert_allclose(got, model(x).detach().numpy(), atol=1e-5)
    assert str(exported) == before
