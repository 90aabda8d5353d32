"""Small transformers with the faults of trained ones: outlier channels, neurons and tokens."""

import numpy as np

from tests.support import Net

WIDTH, HEADS, HIDDEN, WORDS = 64, 4, 128, 300
OUTLIERS = [3, 17, 40]


def transformer(tokens=24, *, post_norm=False, rms=False, masked=False, sharpness=1.0, layers=2):
    """Token ids in, one vector for each token out."""
    net = Net(20)
    table = net.normal(WORDS, WIDTH)
    # Channels that are large for every token, and vast for a few.
    table[:, OUTLIERS] += 12
    table[:8, OUTLIERS] *= 20
    x = net.Add(net.Gather(table, net.input(1, tokens, name="ids")), net.normal(tokens, WIDTH))
    mask = None
    if masked:
        hidden = net.Sub(1, net.Cast(net.input(1, tokens, name="mask"), to=1))
        mask = net.Unsqueeze(net.Mul(hidden, -10000), [1, 2])

    def dense(x, inputs, outputs, scale=1.0):
        weight = net.normal(inputs, outputs, scale=inputs**-0.5) * np.float32(scale)
        return net.Add(net.MatMul(x, weight), net.normal(outputs, scale=0.1))

    def norm(x):
        gain = np.full(WIDTH, 3, np.float32) + net.normal(WIDTH, scale=0.2)
        gain[OUTLIERS] = 3 if post_norm else 0.05
        if not rms:
            return net.LayerNormalization(x, gain, net.normal(WIDTH, scale=0.1))
        return net.Mul(
            net.Div(x, net.Sqrt(net.Add(net.ReduceMean(net.Mul(x, x), [-1]), 1e-6))), gain
        )

    def attention(x):
        def heads(order, scale=1.0):
            shaped = net.Reshape(dense(x, WIDTH, WIDTH, scale), [1, tokens, HEADS, -1])
            return net.Transpose(shaped, perm=order)

        by_head = np.repeat([4, 1, 0.5, 1], WIDTH // HEADS) * sharpness / 8
        scores = net.MatMul(heads([0, 2, 1, 3], by_head), heads([0, 2, 3, 1]))
        weights = net.Softmax(net.Add(scores, mask) if mask else scores)
        joined = net.Transpose(net.MatMul(weights, heads([0, 2, 1, 3])), perm=[0, 2, 1, 3])
        return dense(net.Reshape(joined, [1, tokens, WIDTH]), WIDTH, WIDTH, 0.5)

    def feed_forward(x):
        loud = np.where(np.arange(HIDDEN) % 50 == 7, 30, 1)
        hidden = net.Gelu(dense(x, WIDTH, HIDDEN, loud))
        return dense(hidden, HIDDEN, WIDTH, 0.5 / loud[:, None])

    for layer in [attention, feed_forward] * layers:
        x = norm(net.Add(x, layer(x))) if post_norm else net.Add(x, layer(norm(x)))
    model = net.model(dense(x if post_norm else norm(x), WIDTH, 32))
    for port in model.graph.input:
        port.type.tensor_type.elem_type = 7
    return model


def sentences(model, count, seed=1):
    random = np.random.default_rng(seed)
    tokens = model.graph.input[0].type.tensor_type.shape.dim[1].dim_value
    feeds = []
    for _ in range(count):
        feed = {"ids": random.integers(0, WORDS, (1, tokens))}
        feed["mask"] = (np.arange(tokens) < random.integers(4, tokens + 1))[None].astype(np.int64)
        feeds.append({port.name: feed[port.name] for port in model.graph.input})
    return feeds
