"""Small models with state, and the loop that a user would write around them."""

import numpy as np
import onnxruntime
import toy
from toy import normal

LINK = {"next": "h"}


def gru(path, width=32):
    text = f"""(float[1, batch, 16] x, float[1, batch, {width}] h)
        => (float[1, batch, 8] y, float[1, batch, {width}] next) {{
        all, next = GRU<hidden_size={width}, linear_before_reset=1>(x, w, r, , , h) y = MatMul(next, head) }}"""
    weights = {"w": normal(1, 3 * width, 16, scale=0.2), "r": normal(1, 3 * width, width, scale=width**-0.5)}
    return toy.write(path, text, head=normal(width, 8), **weights)


def rotation(path, width=256):
    """It forgets nothing, so each step's rounding of the weights turns the state a little further astray."""
    text = f"""(float[1, {width}] x, float[1, {width}] h) => (float[1, {width}] y, float[1, {width}] next) {{
        turned = MatMul(h, q) next = Add(turned, x) y = Neg(next) }}"""
    return toy.write(path, text, q=np.linalg.qr(normal(width, width))[0].astype(np.float32))


def total(path):
    text = "(float[n, 4] x, float[n, 4] h) => (float[n, 4] y, float[n, 4] next) { next = Add(h, x) y = Neg(next) }"
    return toy.write(path, text)


def attention(path):
    """Its cache grows, and it counts its steps."""
    text = """(float[1, 1, 16] x, float[1, past, 16] cache, int64[1] step)
        => (float[1, 1, 16] y, float[1, all, 16] present, int64[1] following) {
        key = MatMul(x, w) present = Concat<axis=1>(cache, key) keys = Transpose<perm=[0, 2, 1]>(present)
        scores = MatMul(x, keys) shares = Softmax(scores) y = MatMul(shares, present) following = Add(step, one) }"""
    return toy.write(path, text, w=normal(16, 16, scale=0.2), one=[1])


def by_hand(model, inputs, state):
    """The calls and their outputs. The state is the outputs after the first."""
    model = model if hasattr(model, "run") else onnxruntime.InferenceSession(model)
    calls, outputs = [], []
    for x in inputs:
        calls.append({"x": x, **state})
        outputs.append(model.run(None, calls[-1]))
        state = dict(zip(state, outputs[-1][1:], strict=True))
    return calls, outputs


def zeros(*shape):
    return np.zeros(shape, np.float32)
