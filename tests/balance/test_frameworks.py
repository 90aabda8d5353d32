"""Norms and attention are found in the forms that Paddle and PyTorch export."""

import numpy as np
import pytest

from npubridge import convert_subgraph
from npubridge.balance import STEPS
from npubridge.ir.interpret import interpret
from tests.balance.test_rewrites import rewritten
from tests.frontend.readers.paddle.models import DATA, expected
from tests.support import snr
from tests.transformers import OUTLIERS, WIDTH, WORDS


@pytest.mark.parametrize("name", ["legacy/swin", "pir/swin"])
def test_a_paddle_block_is_rewritten_and_keeps_paddles_result(name):
    x, results = expected(name)
    random = np.random.default_rng(0)
    feeds = [{"x": random.standard_normal(x.shape, np.float32)} for _ in range(8)]
    *programs, done = rewritten(DATA / name, feeds, STEPS, "apu")
    assert {"two-pass norms", "scales for each attention head"} <= set(done)
    for program in programs:
        assert snr(*results.values(), *interpret(program, {"x": x}).values()) > 70


@pytest.mark.parametrize("norm_first", [False, True])
def test_pytorchs_own_encoder_is_rotated_and_stays_on_the_npu(norm_first):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)

    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(WORDS, WIDTH)
            self.table.weight.data[:, OUTLIERS] += 12
            self.table.weight.data[:8, OUTLIERS] *= 20
            self.layer = torch.nn.TransformerEncoderLayer(
                WIDTH, 4, 128, activation="gelu", batch_first=True, norm_first=norm_first
            )
            self.head = torch.nn.Sequential(torch.nn.LayerNorm(WIDTH), torch.nn.Linear(WIDTH, 16))

        def forward(self, ids, padding):
            return self.head(self.layer(self.table(ids), src_key_padding_mask=padding))

    def sentences(count):
        padding = torch.arange(24) >= torch.randint(4, 25, (count, 1))
        return {"ids": torch.randint(WORDS, (count, 24)), "padding": padding}

    model, lines = Encoder().eval(), []
    options = {"effort": "fast", "progress": lines.append}
    result = convert_subgraph(model, "apu", calibration=sentences(32), **options)
    fresh = [sentences(1) for _ in range(8)]
    wanted = [model(**feed).detach().numpy() for feed in fresh]
    assert snr(wanted, [result.run(feed)["output"] for feed in fresh]) > 18
    assert any("rotation" in step.name and step.kept for step in result.report.steps)
    assert result.report.subgraphs == 1
    assert {op.op for op in result.report.cpu_ops} <= {"GATHER", "CAST", "QUANTIZE"}
    assert any("attention" in line for line in lines)
