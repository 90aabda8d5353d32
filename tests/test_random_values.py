"""Random graphs with fills, whole numbers and positions, on inputs that calibration never had.

Each must be right, or be warned of, or be refused. For a long run, name the seeds:
NPUBRIDGE_SEEDS=0:2000 pytest tests/test_random_values.py
"""

import math
import os
import random

import numpy as np
import pytest

from npubridge import ConversionError, convert_subgraph
from tests.special_values import LOWEST, TypedNet
from tests.support import oracle, snr

SEEDS = range(*map(int, os.environ.get("NPUBRIDGE_SEEDS", "0:60").split(":")))
ONCE_FAILED = (536, 598, 888, 897, 1037, 1386, 1587, 1882)
SETTINGS = [("apu", "int8"), ("xnnpack", "int8"), ("edgetpu", "int8"), ("ethos-u", "int8")]
SETTINGS += [("ethos-u", "int16"), ("apu", "uint8"), ("apu", "mixed"), ("xnnpack", "float32")]
RIGHT_DB, FILL = 12, 1000


class Grower:
    def __init__(self, seed):
        self.random, self.net = random.Random(seed), TypedNet(seed=seed)
        self.pick = self.random.choice
        self.shape = self.pick([(1, 6, 12), (1, 8, 8), (1, 3, 20)])
        self.unpadded = {}  # the value of each mask that hides nothing
        self.is_whole = False

    def layer(self, x):
        width = self.shape[-1]
        return self.net.MatMul(x, self.net.normal(width, width, scale=width**-0.5))

    def mask(self, values):
        shape = (1, self.pick([1, self.shape[1]]), self.shape[2])
        name = self.net.padding(*shape, values=values)
        self.unpadded[name] = np.full(shape, np.asarray(values)[1])
        return name

    def keep(self):
        values = self.pick([(0, 1), (False, True), np.float32([0, 1]), np.int32([0, 1])])
        return self.net.Cast(self.mask(values), to=1)

    def filled(self, x):
        net, fill = self.net, self.pick([-1e4, -1e9, -1e30, LOWEST, -math.inf])
        finite, truth = max(fill, -1e30), (False, True)
        x = self.pick(
            [
                lambda: net.Add(x, net.Mul(net.Sub(1, self.keep()), finite)),
                lambda: net.Sub(x, net.Mul(net.Sub(1, self.keep()), -finite)),
                lambda: net.Add(net.Mul(net.Sub(self.keep(), 1), -finite), x),
                lambda: net.Add(x, net.Add(net.Mul(self.keep(), 1e4), -1e4)),
                lambda: net.Add(x, net.Log(self.keep())),
                lambda: net.Where(self.mask(truth), x, fill),
                lambda: net.Where(net.Equal(self.keep(), 0), fill, x),
                lambda: net.Add(x, net.Where(self.mask(truth), 0, fill)),
                lambda: net.Sub(x, net.Where(self.mask(truth), 0, -fill)),
                lambda: net.Min(x, net.Where(self.mask(truth), -fill, fill)),
                lambda: net.Add(x, self.mask(np.float32([fill, 0]))),
                lambda: net.Add(x, np.triu(np.full(self.shape[1:], fill, np.float32), 1)),
            ]
        )()
        after = [lambda: x, lambda: x, lambda: net.Div(x, 4), lambda: net.Add(x, 0.5)]
        return self.pick([*after, lambda: net.Neg(net.Neg(x))])()

    def masked(self, x):
        net = self.net
        z = self.filled(x)
        z = self.filled(z) if self.random.random() < 0.15 else z
        return self.pick(
            [
                lambda: z,
                lambda: net.Softmax(z),
                lambda: self.layer(net.Softmax(z)),
                lambda: net.LogSoftmax(z),
                lambda: net.Exp(net.LogSoftmax(z)),
                lambda: net.Sigmoid(z),
                lambda: net.ReduceMax(z, [-1]),
                lambda: net.MaxPool(z, kernel_shape=[self.shape[-1]]),
                lambda: net.ReduceLogSumExp(z, [-1]),
                lambda: net.TopK(z, [1], outputs=2)[0],
                lambda: net.Mul(net.Cast(net.ArgMax(z, axis=-1), to=1), 1),
            ]
        )()

    def pooled(self, x):
        net, keep = self.net, self.keep()
        count = net.Max(net.ReduceSum(keep, [-1]), 1e-9)
        return net.Div(net.ReduceSum(net.Mul(x, keep), [-1]), count)

    def number(self):
        top, dtype = self.pick([9, 200, 3000]), self.pick([np.int32, np.int64])
        ids = self.net.drawn(lambda r: r.integers(0, top, (1, self.shape[1], 1), dtype))
        if self.random.random() < 0.3:
            return self.net.Gather(np.arange(top, dtype=np.float32) * 2, ids)
        return self.net.Cast(ids, to=1)

    def counted(self, x):
        net, number, width = self.net, self.number(), self.pick([7, 24, 41, 55])
        row, self.is_whole = net.Floor(net.Div(number, width)), True
        return self.pick(
            [
                lambda: row,
                lambda: net.Sub(number, net.Mul(row, width)),
                lambda: net.Ceil(net.Div(net.Add(number, 1), width)),
                lambda: net.Add(net.Mul(number, 3), 1),
                lambda: net.Cast(net.Cast(net.Div(number, width), to=6), to=1),
            ]
        )()

    def turned(self, x):
        net, width = self.net, self.shape[-1]
        rates = np.geomspace(1, 1e-3, width, dtype=np.float32)[None]
        angle = self.pick([net.Mul, net.MatMul])(self.number(), rates)
        return self.pick([net.Mul, net.Add])(x, self.pick([net.Sin, net.Cos])(angle))

    def model(self):
        x = self.layer(self.net.input(*self.shape))
        x = self.turned(x) if self.random.random() < 0.2 else x
        last = self.pick([*[self.masked] * 7, self.pooled, self.counted, self.turned])
        return self.net.model(*([x] if last == self.counted else []), last(x))


def is_right(wanted, got, is_whole):
    if is_whole:
        return np.array_equal(wanted, np.rint(got))
    is_fill = wanted < -FILL
    if (got[is_fill] > wanted[~is_fill].min()).any():
        return False
    if (wanted == np.rint(wanted)).all():  # the best class, which a near tie may change
        return np.mean(wanted == np.rint(got)) > 0.8
    return snr(wanted[~is_fill], got[~is_fill]) > RIGHT_DB


@pytest.mark.parametrize("seed", sorted({*SEEDS, *ONCE_FAILED}))
def test_a_file_is_right_or_warned_of_or_refused(seed, record_property):
    grower = Grower(seed)
    model, (target, precision) = grower.model(), grower.pick(SETTINGS)
    usual = grower.unpadded if grower.pick([False, True]) else {}
    samples = [feed | usual for feed in grower.net.feeds(40)] if precision != "float32" else None
    try:
        result = convert_subgraph(
            model, target, precision=precision, calibration=samples, effort="fast"
        )
    except ConversionError as error:
        record_property("outcome", f"refused: {error}")
        return
    fresh, name = grower.net.feeds(16, seed=2), model.graph.output[-1].name
    wanted = np.stack([each[name] for each in oracle(model, fresh)])
    got = np.stack([result.run(feed)[name] for feed in fresh])
    right = is_right(wanted, got, grower.is_whole)
    record_property("outcome", "right" if right else "warned")
    assert right or result.report.warnings
