"""Seeded random ONNX graphs of ops that are sensitive to the order of axes."""

import math
import random

import numpy as np
from onnxruntime.capi import onnxruntime_pybind11_state as ort

from tests.special_values import LOWEST, TypedNet
from tests.support import oracle

MAX_ELEMENTS = 6000
_INVALID = (ort.Fail, ort.InvalidArgument, ort.InvalidGraph, ort.RuntimeException)


def random_graph(seed):
    """A model of up to 12 steps. ONNX Runtime gives every shape, and vetoes invalid steps."""
    return _Grower(seed).grow()


def random_special_graph(seed):
    """A model that may also have masks, guards, integers and scales, and the Net for its feeds."""
    grower = _SpecialGrower(seed)
    return grower.grow(), grower.net


class _Grower:
    """Each `step_` method adds a few nodes after x, or returns None if x does not suit it."""

    def __init__(self, seed):
        self.dice, self.net, self.shapes = random.Random(seed), TypedNet(20, seed), {}
        self.pick, self.between = self.dice.choice, self.dice.randint
        # Equal extents hide no wrong axis from the values, but do from the shapes.
        self.extent = self.pick([None, None, None, 2, 3, 4])

    def grow(self):
        made = [self.new_input(self.new_shape())]
        steps, wanted = self.steps(), self.between(2, 12)
        for _ in range(100):
            x = made[-1] if self.chance(0.8) else self.pick(made)
            if y := self.attempt(self.pick(steps), x):
                made.append(y)
            if len(made) > wanted:
                break
        read = {name for node in self.net.nodes for name in node.input}
        return self.net.model(*(y for y in made[1:] if y not in read or self.chance(0.08)))

    def steps(self):
        steps = [name for name in dir(self) if name.startswith("step_")]
        # A few favourites, so that ops meet their own kind.
        return steps + ["step_conv"] * 5 + self.dice.sample(steps, 3) * 6

    def attempt(self, step, x):
        net = self.net
        nodes, weights, inputs = len(net.nodes), len(net.weights), dict(net.shapes)
        if y := getattr(self, step)(x, self.shapes[x]):
            model = net.model(y)
            try:
                value = oracle(model, net.feeds(1))[0][y]
            except _INVALID:
                value = np.zeros(0)
            if 1 < value.size <= MAX_ELEMENTS and value.ndim <= 6 and _is_lively(value):
                self.shapes[y] = value.shape
                return y
        del net.nodes[nodes:], net.weights[weights:]
        self.shapes = {k: v for k, v in self.shapes.items() if k in inputs or k not in net.shapes}
        net.shapes, net.draws = inputs, {k: v for k, v in net.draws.items() if k in inputs}
        return None

    def chance(self, probability):
        return self.dice.random() < probability

    def new_shape(self):
        rank = self.pick([1, 2, 3, 3, 4, 4, 4, 4, 4, 4, 4, 5, 5, 6])
        sizes = [2, 3, 4, 5, 6, 7, 8, 9, 12, 16][: {5: 6, 6: 6}.get(rank, 10)]
        shape = [self.extent] * rank if self.extent else self.dice.sample(sizes, rank)
        if rank > 2 and self.chance(0.75):
            shape[0] = 1
        if rank > 2 and self.chance(0.15):
            shape[self.dice.randrange(rank)] = 1
        return shape

    def new_input(self, shape):
        name = self.net.input(*shape)
        self.shapes[name] = tuple(shape)
        return name

    def axis(self, shape):
        return self.dice.randrange(-len(shape), len(shape))

    def axes(self, shape):
        return self.dice.sample(range(len(shape)), self.between(1, min(3, len(shape))))

    def broadcasting(self, shape):
        """A shape that broadcasts against this one."""
        if len(shape) > 1 and self.chance(0.4):
            return (shape[1], *[1] * (len(shape) - 2))
        return tuple(self.pick([n, 1]) for n in shape)[self.between(0, len(shape)) :]

    def partner(self, shape, fits):
        """An earlier tensor that fits, or a new input or a constant of this shape."""
        earlier = [name for name, other in self.shapes.items() if fits(other)]
        if earlier and self.chance(0.6):
            return self.pick(earlier)
        return self.new_input(shape) if shape and self.chance(0.3) else self.net.normal(*shape)

    def window(self, shape, dilated=True):
        count = len(shape) - 2

        def each(choices):
            equal = self.chance(0.7)
            return [self.pick(choices)] * count if equal else self.dice.choices(choices, k=count)

        kernel = each([1, 1, 2, 3, 3, 3, 4, 5, 9])
        window = {"kernel_shape": kernel, "strides": each([1, 1, 1, 2, 2, 3, 4, 5])}
        if self.chance(0.15):
            return {**window, "strides": kernel}
        if dilated and self.chance(0.2):
            window["dilations"] = each([1, 2, 3])
        elif self.chance(0.15) and all(map(int.__le__, window["strides"], kernel)):
            return {**window, "auto_pad": self.pick(["SAME_UPPER", "SAME_LOWER"])}
        odd = self.chance(0.3)
        return {**window, "pads": [self.dice.randrange(k) if odd else k // 2 for k in kernel * 2]}

    def step_conv(self, x, shape):
        if not 3 <= len(shape) <= 5:
            return None
        depth = shape[1]
        group = self.pick([1, 1, depth, self.pick(_divisors(depth))])
        filters = group * self.pick([1, 1, 2]) if group > 1 else self.extent or self.between(1, 12)
        window = self.window(shape) if self.chance(0.7) else {"kernel_shape": [1] * len(shape[2:])}
        kernel = (depth // group, *window["kernel_shape"])
        weight = self.net.normal(filters, *kernel, scale=math.prod(kernel) ** -0.5)
        bias = [self.net.normal(filters, scale=0.3)] * self.chance(0.8)
        return self.net.Conv(x, weight, *bias, group=group, **window)

    def step_conv_transpose(self, x, shape):
        if len(shape) not in (3, 4):
            return None
        window, group = self.window(shape), self.pick([1, 1, self.pick(_divisors(shape[1]))])
        window.pop("auto_pad", None)
        if self.chance(0.3):
            window["output_padding"] = [self.dice.randrange(s) for s in window["strides"]]
        filters = self.between(1, 3)
        weight = self.net.normal(shape[1], filters, *window["kernel_shape"], scale=0.4)
        bias = self.net.normal(filters * group, scale=0.3)
        return self.net.ConvTranspose(x, weight, bias, group=group, **window)

    def step_pool(self, x, shape):
        if not 3 <= len(shape) <= 5:
            return None
        if self.chance(0.2):
            return self.pick([self.net.GlobalAveragePool, self.net.GlobalMaxPool])(x)
        window = self.window(shape, dilated=False)
        sides = np.reshape(window.get("pads", [0, 0] * len(shape[2:])), (2, -1)).sum(axis=0)
        if (sides + shape[2:] < window["kernel_shape"]).any():
            return None
        window["ceil_mode"] = "pads" in window and self.chance(0.25)
        if self.chance(0.5):
            return self.net.MaxPool(x, **window)
        return self.net.AveragePool(x, count_include_pad=self.between(0, 1), **window)

    def step_resize(self, x, shape):
        if len(shape) != 4:
            return None
        factors = [2, 2, 2, 3, 4, 0.5, 1.5, 1]
        scales = [self.pick(factors)] * 2 if self.chance(0.7) else self.dice.sample(factors, 2)
        if any(n * scale % 1 for n, scale in zip(shape[2:], scales, strict=True)):
            return None
        mode = self.pick(["nearest", "linear"])
        places = ["half_pixel", "asymmetric", "pytorch_half_pixel", "align_corners"]
        return self.net.Resize(
            x,
            "",
            np.float32([1, 1, *scales]),
            mode=mode,
            # Nearest with other modes has ties, which rounding decides.
            coordinate_transformation_mode=self.pick(places) if mode == "linear" else "asymmetric",
            nearest_mode=self.pick(["floor", "floor", "round_prefer_ceil", "round_prefer_floor"]),
        )

    def step_activation(self, x, shape):
        net = self.net
        plain = ["Relu"] * 5 + ["Sigmoid", "Tanh", "HardSwish", "HardSigmoid"]
        plain += ["Abs", "Neg", "Elu", "Erf", "Gelu"]
        return self.pick(
            [
                *[lambda: getattr(net, self.pick(plain))(x)] * 7,
                lambda: net.LeakyRelu(x, alpha=self.pick([0.1, 0.3, -0.5, 1.5])),
                lambda: net.PRelu(x, net.normal(*self.broadcasting(shape), scale=0.5)),
                lambda: net.Clip(x, *self.pick([(0, 6), (-1, 1), (0, 1), (-0.5, 2), (0.25, 3)])),
                lambda: net.Mul(x, self.pick([net.Sigmoid, net.HardSigmoid])(x)),
                lambda: net.Mul(x, net.Div(net.Clip(net.Add(x, 3), 0, 6), 6)),
                lambda: net.Gelu(x, approximate="tanh"),
                lambda: net.Exp(net.Tanh(x)),
                lambda: net.Div(x, net.Sqrt(net.Add(net.Abs(x), 1))),
            ]
        )()

    def step_affine(self, x, shape):
        net = self.net
        if len(shape) > 1 and self.chance(0.3):
            scale, bias, mean, spread = (net.normal(shape[1], scale=0.3) for _ in range(4))
            return net.BatchNormalization(x, 1 + scale, bias, mean, 1 + np.abs(spread))
        for op in self.dice.choices([net.Mul, net.Add, net.Sub], k=2):
            operands = [x, np.asarray(0.5 + net.normal(*self.broadcasting(shape)))]
            x = op(*self.dice.sample(operands, 2))
        return x

    def step_binary(self, x, shape):
        own = shape if self.chance(0.4) else self.broadcasting(shape)
        own = [self.between(1, 3) if n == m == 1 else m for n, m in _from_last(shape, own)][::-1]
        other = self.partner(
            own, lambda s: all(a == b or 1 in (a, b) for a, b in _from_last(shape, s))
        )
        op = getattr(self.net, self.pick(["Add", "Add", "Mul", "Mul", "Sub", "Max", "Min"]))
        return op(*self.dice.sample([x, other], 2))

    def step_gate(self, x, shape):
        gate = self.net.Sigmoid(self.net.ReduceMean(x, self.axes(shape)))
        return self.net.Mul(self.net.Expand(gate, list(shape)) if self.chance(0.5) else gate, x)

    def step_transpose(self, x, shape):
        perm = self.dice.sample(range(len(shape)), len(shape))
        if len(shape) == 4 and self.chance(0.5):
            perm = self.pick([[0, 2, 3, 1], [0, 3, 1, 2]])
        return self.net.Transpose(x, perm=perm)

    def step_reshape(self, x, shape):
        new, kind = list(shape), self.between(0, 4)
        axis = self.dice.randrange(len(shape))
        if kind == 0:
            new[axis : axis + 2] = [math.prod(new[axis : axis + 2])]
        elif kind == 1:
            new[axis : axis + 1] = [self.pick(_divisors(new[axis])), -1]
        elif kind == 2:
            new = [n for n in new if n > 1] if self.chance(0.5) else [*new[:axis], 1, *new[axis:]]
        elif kind == 3:
            return self.net.Flatten(x, axis=self.pick([1, axis]))
        else:
            new = [1]
            for _ in range(self.pick([1, 2, 2, 2, 3, 4])):
                new.append(self.pick(_divisors(math.prod(shape) // math.prod(new))))
            new.append(-1)
        return self.net.Reshape(x, new)

    def step_shuffle(self, x, shape):
        axis = self.pick([1 % len(shape), self.dice.randrange(len(shape))])
        split = [*shape[:axis], self.pick(_divisors(shape[axis])), -1, *shape[axis + 1 :]]
        perm = [*range(axis), axis + 1, axis, *range(axis + 2, len(split))]
        swapped = self.net.Transpose(self.net.Reshape(x, split), perm=perm)
        return self.net.Reshape(swapped, list(shape))

    def step_blocks(self, x, shape):
        if len(shape) != 4:
            return None
        block = self.pick([2, 2, 3])
        if shape[1] % block**2 == 0:
            return self.net.DepthToSpace(x, blocksize=block, mode=self.pick(["DCR", "CRD"]))
        return self.net.SpaceToDepth(x, blocksize=block)

    def step_slice(self, x, shape):
        axes = self.axes(shape)[: self.pick([1, 1, 3])]
        steps = [self.pick([1, 1, 1, 1, 2, 3, -1, -2]) for _ in axes]
        ends = [sorted(self.dice.sample(range(shape[axis] + 1), 2)) for axis in axes]
        ends = [pair if s > 0 else (pair[1], -99) for pair, s in zip(ends, steps, strict=True)]
        return self.net.Slice(x, *map(list, zip(*ends, strict=True)), axes, steps)

    def step_split(self, x, shape):
        """Two parts, one of them changed, and joined again; or a roll."""
        axis = self.pick([1 % len(shape), self.axis(shape)])
        if shape[axis] == 1:
            return None
        cut = self.between(1, shape[axis] - 1)
        head, tail = self.net.Split(x, [cut, shape[axis] - cut], axis=axis, outputs=2)
        if self.chance(0.6):
            head = self.pick([self.net.Relu, self.net.Tanh])(head)
        return self.net.Concat(tail, head, axis=axis)

    def step_gather(self, x, shape):
        axis = self.pick([1 % len(shape), self.axis(shape)])
        extent, draw = shape[axis], self.net.random
        indices = draw.permutation(extent)
        if self.chance(0.6):
            indices = draw.integers(-extent, extent, self.pick([(), 2, 5, 11, (2, 3)]))
        return self.net.Gather(x, np.asarray(indices), axis=axis)

    def step_pad(self, x, shape):
        axes = range(2, len(shape)) if self.chance(0.5) else self.axes(shape)
        mode = self.pick(["constant"] * 4 + ["reflect", "edge"])
        sizes = [0, 1, 1, 2, -1] if mode == "constant" else [0, 1, 2]
        pads = [self.pick(sizes) * (axis in axes) for axis in [*range(len(shape))] * 2]
        if mode == "reflect" and any(p >= n for p, n in zip(pads, shape * 2, strict=True)):
            return None
        if any(p < 0 and n < 3 for p, n in zip(pads, shape * 2, strict=True)):
            return None
        return self.net.Pad(x, pads, self.pick([0, 0, 0, 1.5, -2]), mode=mode)

    def step_concat(self, x, shape):
        axis = self.pick([1 % len(shape), self.axis(shape)])

        def sized(other, extent):
            return tuple(extent if i == axis % len(shape) else n for i, n in enumerate(other))

        parts = [x]
        for _ in range(self.pick([1, 1, 1, 2, 3, 6])):
            own = sized(shape, self.extent or self.between(1, 3))
            parts.append(self.partner(own, lambda other: sized(other, 0) == sized(shape, 0)))
        return self.net.Concat(*self.dice.sample(parts, len(parts)), axis=axis)

    def step_tile(self, x, shape):
        return self.net.Tile(x, [self.pick([1, 1, 1, 2, 3]) for _ in shape])

    def step_reduce(self, x, shape):
        kind = self.pick(["Mean", "Mean", "Sum", "Max", "Min"])
        keep = int(self.chance(0.7))
        return getattr(self.net, f"Reduce{kind}")(x, self.axes(shape), keepdims=keep)

    def step_softmax(self, x, shape):
        op = self.net.Softmax if self.chance(0.8) else self.net.LogSoftmax
        return op(x, axis=self.axis(shape))

    def step_norm(self, x, shape):
        axis = self.axis(shape)
        if len(shape) > 2 and math.prod(shape[2:]) > 7 and self.chance(0.3):
            scale, bias = 1 + self.net.normal(2, shape[1], scale=0.3)
            return self.net.InstanceNormalization(x, scale, bias, epsilon=0.05)
        scale, bias = 1 + self.net.normal(2, *shape[axis:], scale=0.3)
        wide = math.prod(shape[axis:]) > 3
        return wide and self.net.LayerNormalization(x, scale, bias, axis=axis, epsilon=0.05)

    def step_dense(self, x, shape):
        width = self.extent or self.pick([shape[-1], self.between(1, 9)])
        if shape[-1] * width > 10**5:
            return None
        y = self.net.MatMul(x, self.net.normal(shape[-1], width, scale=shape[-1] ** -0.5))
        if width == shape[-1] and self.chance(0.4):
            return self.net.Add(x, y)
        return self.net.Add(y, self.net.normal(width)) if self.chance(0.5) else y

    def step_matmul(self, x, shape):
        if len(shape) < 2:
            return None
        batch, width = self.broadcasting(shape[:-2]), self.extent or self.between(1, 5)
        if self.chance(0.3):
            perm = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
            other = self.net.Transpose(self.net.Tanh(x), perm=perm)
        elif self.chance(0.3):
            return self.net.MatMul(self.partner((*batch, width, shape[-2]), lambda _: False), x)
        else:
            other = self.partner((*batch, shape[-1], width), lambda s: s[-2:-1] == shape[-1:])
        return self.net.Mul(self.net.MatMul(x, other), shape[-1] ** -0.5)


class _SpecialGrower(_Grower):
    def steps(self):
        special = ["step_mask", "step_guard", "step_guard", "step_integers", "step_scale"]
        return super().steps() + special * self.pick([0, 2, 5])

    def step_mask(self, x, shape):
        net, width = self.net, shape[-1]
        own = (*(self.pick([1, 1, n]) for n in shape[:-1]), width)
        hidden = self.pick([-1e4, -1e9, LOWEST, -math.inf])

        def by_product():
            keep = net.Cast(net.padding(*own, values=(0, 1)), to=1)
            return net.Add(x, net.Mul(net.Sub(1, keep), max(hidden, LOWEST)))

        scores = self.pick(
            [
                by_product,
                lambda: net.Where(net.padding(*own), x, hidden),
                lambda: net.Where(net.Equal(net.padding(*own, values=(0, 1)), [0]), hidden, x),
                lambda: net.Add(x, net.Where(net.padding(*own), 0, hidden)),
                lambda: net.Add(x, net.padding(*own, values=np.float32([max(hidden, -1e9), 0]))),
            ]
        )()
        if len(shape) > 1 and self.chance(0.3):
            scores = net.Add(scores, np.triu(np.full(shape[-2:], hidden, np.float32), 1))
        y = net.Softmax(scores, axis=-1)
        return net.Where(net.IsNaN(y), 0, y) if self.chance(0.3) else y

    def step_guard(self, x, shape):
        net, epsilon, axes = self.net, self.pick([1e-12, 1e-6, 1e-3, 0.1]), self.axes(shape)
        if math.prod(shape[axis] for axis in axes) < 3:
            # So few values over their own size are a step function, which no rounding can follow.
            axes = list(range(len(shape)))
        size = self.pick([net.Relu, net.Abs, lambda x: net.Mul(x, x)])(x)
        guard = self.pick([net.Add, net.Add, net.Max, net.Clip])

        def length(reduce):
            return net.Sqrt(guard(reduce(net.Mul(size, size), axes), epsilon))

        return self.pick(
            [
                lambda: net.Sqrt(size),
                lambda: net.Sqrt(guard(size, epsilon)),
                lambda: net.Log(guard(size, epsilon)),
                lambda: net.Log(guard(net.ReduceMean(size, axes), epsilon)),
                lambda: net.Log(net.Sigmoid(x)),
                lambda: net.Softplus(x),
                lambda: net.Reciprocal(guard(size, 0.1)),
                lambda: net.Pow(size, self.pick([0.3, 0.5, 1.5, 2, 3])),
                lambda: net.Pow(guard(size, 0.05), self.pick([-0.5, -1, -0.75])),
                lambda: net.Div(size, guard(net.ReduceSum(size, axes), epsilon)),
                lambda: net.Div(size, guard(net.ReduceMax(size, axes), epsilon)),
                lambda: net.Div(size, length(self.pick([net.ReduceSum, net.ReduceMean]))),
                lambda: net.Div(x, guard(net.ReduceL2(x, axes), epsilon)),
            ]
        )()

    def step_integers(self, x, shape):
        net, axis = self.net, self.axis(shape)

        def ids(low, high, size, dtype=np.int64):
            return net.drawn(lambda random: random.integers(low, high, size, dtype))

        def embedded(rows):
            table = net.normal(rows, shape[-1])
            return net.Add(x, net.Gather(table, ids(-rows * (rows < 256), rows, shape[-2:-1])))

        return self.pick(
            [
                lambda: embedded(self.pick([2, 7, 300])),
                lambda: net.Gather(x, ids(-shape[axis], shape[axis], 3), axis=axis),
                lambda: net.Mul(x, net.Cast(net.padding(shape[-1]), to=1)),
                lambda: net.Where(net.padding(shape[-1]), x, net.Tanh(x)),
                lambda: net.Where(net.Greater(x, 0), x, net.Mul(x, 0.2)),
                lambda: net.Div(
                    x, net.Cast(net.Add(ids(0, 4, shape[-1], np.int32), np.int32(1)), to=1)
                ),
            ]
        )()

    def step_scale(self, x, shape):
        zero = self.pick([np.int8(0), np.int8(-20), np.uint8(128), np.uint8(100)])
        scale = self.pick([0.02, 0.04])
        return self.net.DequantizeLinear(self.net.QuantizeLinear(x, scale, zero), scale, zero)


def _divisors(number):
    return [d for d in range(1, number + 1) if number % d == 0]


def _from_last(one, other):
    return zip(one[::-1], other[::-1], strict=False)


def _is_lively(value):
    """A tensor that is nearly constant, or huge, would hide errors behind it."""
    return np.isfinite(value).all() and value.std() > 0.02 and np.abs(value).max() < 60
