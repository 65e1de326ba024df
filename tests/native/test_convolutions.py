"""Convolutions, pooling, resizing and padding against ONNX Runtime, with each tensor against a guard page."""

import re

import numpy as np
import pytest
import toy

from hotlap.model.onnx_file import read_onnx
from hotlap.native import bands
from hotlap.native.codegen.targets import INSTRUCTION_SETS
from hotlap.native.frontend import precisions
from hotlap.native.runner import NativeModel
from hotlap.rewrites import sensitivity
from hotlap.rewrites.job import Job

ERRORS = {"fp32": 5e-6, "int16": 1.5e-3, "int8": 0.06}


def normal(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def attributes(**given):
    texts = (f'"{x}"' if isinstance(x, str) else np.asarray(x).tolist() for x in given.values())
    return f"<{', '.join(f'{name}={text}' for name, text in zip(given, texts, strict=True))}>"


def picture(body, axes=2, turned=False, inputs=""):
    """`body` makes y from x. A picture that is `turned` arrives with its channels last, as from TensorFlow."""
    sizes = ", ".join("HW"[:axes])
    head = f"(float[N, {sizes}, C] given{inputs})" if turned else f"(float[N, C, {sizes}] given{inputs})"
    start = f"Transpose{attributes(perm=[0, axes + 1, *range(1, axes + 1)])}" if turned else "Identity"
    return f"{head} => (float[n, c, {sizes.lower()}] y) {{ x = {start}(given) {body} }}"


def pictures(rng, channels, least, turned=False, more=(0, 6, 21)):
    shapes = [
        (rng.integers(1, 3), channels, *(np.add(least, rng.integers(0, extra + 1, len(least))))) for extra in more
    ]
    return [{"given": np.moveaxis(x, 1, -1).copy() if turned else x} for x in (normal(rng, *each) for each in shapes)]


def window(rng, axes, most=5):
    size, dilations = rng.integers(1, most + 1, axes), rng.choice([1, 1, 2, 3], axes)
    settings = {"kernel_shape": size, "strides": rng.choice([1, 1, 2, 3], axes), "dilations": dilations}
    return {**settings, "pads": rng.integers(0, np.tile(size, 2))}, (size - 1) * dilations + 1


CHANNELS = {  # groups, and the inputs and outputs of each
    "dense": lambda rng: (1, rng.choice([24, 33, 64, 70]), rng.choice([24, 33, 48, 80, 130])),
    "narrow": lambda rng: (1, rng.choice([1, 3, 17]), rng.choice([1, 5, 32])),
    "grouped": lambda rng: (rng.choice([2, 3, 8]), rng.choice([1, 4, 26]), rng.choice([2, 4, 25])),
    "depthwise": lambda rng: (rng.choice([2, 16, 37]), 1, 1),
}


@pytest.mark.parametrize(
    ("kind", "precision"),
    [*((kind, "fp32") for kind in CHANNELS), ("dense", "int16"), ("grouped", "int16"), ("dense", "int8")],
)
def test_convolutions_of_any_geometry(everywhere, kind, precision, monkeypatch):
    monkeypatch.setattr(precisions, "fastest_method", lambda weights, result, precision: (precision, 0))
    for rng in everywhere.cases(6):
        axes, turned, (groups, width, columns) = rng.integers(1, 3), rng.integers(2), CHANNELS[kind](rng)
        settings, span = window(rng, axes, 12 if axes == 1 else 4)
        text = picture(f"c = Conv{attributes(group=groups, **settings)}(x, w, b) y = LeakyRelu(c)", axes, turned)
        w, b = normal(rng, groups * columns, width, *settings["kernel_shape"]), normal(rng, groups * columns)
        feeds = pictures(rng, groups * width, span, turned)
        path, narrow = everywhere.write(text, w=w, b=b), bool(rng.integers(2))
        everywhere.check(path, feeds, precision, ERRORS[precision], samples=feeds, is_narrow=narrow)
        assert kind != "dense" or any(precision in label for label in everywhere.labels)


@pytest.mark.parametrize("precision", ["fp32", "int16"])
@pytest.mark.parametrize("side", [2, 4])
def test_winograd(everywhere, side, precision, monkeypatch):
    monkeypatch.setattr(precisions, "fastest_method", lambda weights, result, precision: (precision, side))
    for rng, width, columns in zip(everywhere.cases(4), [33, 64, 640, 24], [33, 130, 80, 24], strict=False):
        pads, skip = ([1] * 4, "Add(c, x)") if width == columns else (rng.integers(0, 3, 4), "Relu(c)")
        text = picture(f"c = Conv{attributes(pads=pads)}(x, w, b) y = {skip}")
        path = everywhere.write(text, w=normal(rng, columns, width, 3, 3), b=normal(rng, columns))
        feeds = pictures(rng, width, [3, 3], more=(0, 6, 40))
        # Both sides round to within half a step, of a length of 46,330. Larger patches magnify that 8-fold.
        rounding = (width / 6) ** 0.5 / 46_330 * {2: 3, 4: 8}[side]
        everywhere.check(path, feeds, precision, rounding if precision == "int16" else ERRORS[precision])
        assert f"{precision} Winograd convolution" in everywhere.labels
    for value in (np.nan, np.inf):
        feeds[-1]["given"][0, 0, 1, 1] = value
        assert everywhere.run(path, feeds[-1:], precision) == [None]


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER", "VALID"])
@pytest.mark.parametrize("op", ["Conv", "MaxPool", "AveragePool"])
def test_automatic_padding(here, op, mode):
    for rng in here.cases(4):
        size = rng.integers(2, 5, 2)
        settings = attributes(auto_pad=mode, kernel_shape=size, strides=rng.integers(1, 3, 2))
        text = picture(f"y = {op}{settings}(x{', w' * (op == 'Conv')})")
        here.check(here.write(text, w=normal(rng, 8, 5, *size)), pictures(rng, 5, size))


@pytest.mark.parametrize("kind", CHANNELS)
def test_transposed_convolutions(everywhere, kind):
    for rng in everywhere.cases(6):
        axes, (groups, width, columns) = rng.integers(1, 3), CHANNELS[kind](rng)
        settings, _ = window(rng, axes)
        settings["output_padding"] = rng.integers(0, settings["strides"])
        text = picture(f"c = ConvTranspose{attributes(group=groups, **settings)}(x, w, b) y = Relu(c)", axes)
        w, b = normal(rng, groups * width, columns, *settings["kernel_shape"]), normal(rng, groups * columns)
        everywhere.check(everywhere.write(text, w=w, b=b), pictures(rng, groups * width, [5] * axes))


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_pooling(everywhere, op):
    for rng in everywhere.cases(12):
        axes, turned = rng.integers(1, 3), rng.integers(2)
        settings, span = window(rng, axes, rng.choice([3, 13]))
        settings |= {"ceil_mode": rng.integers(2)} | ({"count_include_pad": rng.integers(2)} if op != "MaxPool" else {})
        path = everywhere.write(picture(f"y = {op}{attributes(**settings)}(x)", axes, turned), 19)
        everywhere.check(path, pictures(rng, rng.choice([1, 16, 21]), span, turned))


SPREADING = {
    "direct": "y = Conv<pads=[1, 1, 1, 1], strides=[2, 2]>(x, dense)",
    "depthwise": "y = Conv<group=32, pads=[1, 1, 1, 1]>(x, thin)",
    "joined groups": "y = Conv<group=16>(x, pairs)",
    "transposed": "y = ConvTranspose<strides=[2, 2]>(x, dense)",
    "maximum": "y = MaxPool<kernel_shape=[3, 3]>(x)",
    "mean": "y = AveragePool<kernel_shape=[3, 3]>(x)",
    "linear": 'y = Resize<mode="linear">(x, , twice)',
    "nearest": "y = Resize(x, , twice)",
}


@pytest.mark.parametrize("precision", ["fp32", "int16"])
@pytest.mark.parametrize("kind", SPREADING)
def test_a_nan_goes_where_the_source_takes_it_or_is_handed_on(here, kind, precision):
    (rng,) = here.cases(1)
    weights = {name: normal(rng, 32, width, 3, 3) for name, width in {"dense": 32, "thin": 1, "pairs": 2}.items()}
    path = here.write(picture(SPREADING[kind]), twice=np.float32([1, 1, 2, 2]), **weights)
    for value in (np.nan, np.inf, -np.inf):
        feed = {"given": normal(rng, 2, 32, 9, 9)}
        feed["given"][0, 3, 4, 5] = value
        if here.run(path, [feed], precision) != [None]:
            here.check(path, [feed], precision, ERRORS[precision])
        else:
            assert kind not in ("depthwise", "mean", "nearest")


def test_each_pixel_has_its_own_scale(here):
    (rng,) = here.cases(1)
    path = here.write(picture("y = Conv<strides=[2, 2]>(x, w)"), w=normal(rng, 32, 32, 3, 3))
    feed = {"given": normal(rng, 2, 32, 9, 9) * np.float32([1e-20, 1])[:, None, None, None]}
    feed["given"][1, :, 0, 0] = 1e20
    ((got,),), ((want,),) = here.run(path, [feed], "int16"), toy.reference(path, [feed])
    misses, sizes = (np.linalg.norm(each.astype(float), axis=1) for each in (got - want, want))
    assert (misses < ERRORS["int16"] * sizes).all()


@pytest.mark.parametrize("places", ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"])
@pytest.mark.parametrize("mode", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil", "linear", "cubic"])
def test_resizing(here, mode, places):
    settings = {"mode": mode} if mode in ("linear", "cubic") else {"nearest_mode": mode}
    node = f"Resize{attributes(coordinate_transformation_mode=places, **settings)}"
    for rng in here.cases(8):
        scales, turned = np.float32([1, 1, *rng.choice([0.3, 0.5, 1, 1.1, 1.5, 2, 3, 4], 2)]), rng.integers(2)
        by_size = "whole = Shape<end=2>(x) sizes = Concat<axis=0>(whole, new) y = NODE(x, , , sizes)"
        text = picture(rng.choice([by_size, "y = NODE(x, , scales)"]).replace("NODE", node), 2, turned)
        path = here.write(text, scales=scales, new=rng.integers(1, 30, 2))
        here.check(path, pictures(rng, rng.choice([1, 3, 20]), [4, 4], turned, (0, 2, 6, 10, 21, 40)))


def test_resizing_on_every_instruction_set(everywhere):
    for rng, mode in zip(everywhere.cases(2), ["linear", "nearest"], strict=False):
        text = picture(f'y = Resize<mode="{mode}">(x, , scales)', 2, mode == "nearest")
        path = everywhere.write(text, scales=np.float32([1, 1, 1.5, 3]))
        everywhere.check(path, pictures(rng, 19, [2, 2], mode == "nearest"))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_padding(here, mode):
    for rng in here.cases(6):
        pads, turned = (
            rng.integers(-2 * (mode == "constant"), 4, 8) * np.tile([0, rng.integers(2), 1, 1], 2),
            rng.integers(2),
        )
        path = here.write(
            picture(f'y = Pad<mode="{mode}">(x, pads, value)', 2, turned), 19, pads=pads, value=np.float32(7)
        )
        here.check(path, pictures(rng, 6, [5, 5], turned), within=0)


def test_a_network_of_every_kind_of_layer(everywhere):
    (rng,) = everywhere.cases(1)
    text = picture("""a = Conv<strides=[2, 2], pads=[1, 1, 1, 1]>(x, stem) n = BatchNormalization(a, one, b, b, one)
        h = HardSwish(n) d = Conv<group=32, pads=[1, 1, 1, 1]>(h, thin, b) mean = GlobalAveragePool(d)
        e = Conv(mean, square, b) gate = HardSigmoid(e) gated = Mul(d, gate) p = Conv(gated, square) s = Add(p, h)
        up = Resize(s, , twice) down = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(up)
        both = Concat<axis=1>(down, s) mixed = DepthToSpace<blocksize=2>(both) y = Conv(mixed, last)""")
    shapes = {"stem": (32, 3, 3, 3), "thin": (32, 1, 3, 3), "square": (32, 32, 1, 1), "last": (5, 16, 1, 1), "b": [32]}
    weights = {name: normal(rng, *shape) / 4 for name, shape in shapes.items()}
    path = everywhere.write(text, one=np.ones(32, "f"), twice=np.float32([1, 1, 2, 2]), **weights)
    for precision in ("fp32", "int16"):
        everywhere.check(path, pictures(rng, 3, [8, 8], more=(0, 9, 90)), precision, ERRORS[precision])
    large = [{"given": normal(rng, 1, 3, 150, 140)}]
    everywhere.check(path, large, "int16", ERRORS["int16"])
    assert "elementwise + rounding + int16 product" in everywhere.labels


def random_network(rng):
    """Layers that each read earlier ones, of any width and at one size, with a last one that may have strides."""
    lines, weights, widths = [], {}, {"x": 24}

    def weight(*shape):
        weights[name := f"w{len(weights)}"] = normal(rng, *shape) / np.float32(np.prod(shape[1:])) ** 0.5
        return name

    for at in range(count := rng.integers(3, 9)):
        names, stride = list(widths), rng.integers(1, 3) if at >= count - 1 else 1
        x, other, y = names[-1] if rng.random() < 0.85 else rng.choice(names), rng.choice(names), f"t{at}"
        width, size, gap = widths[x], rng.choice([3, 5]), rng.choice([1, 1, 2])
        new, sliding = (
            rng.choice([24, 40]),
            {"pads": [size // 2 * gap] * 4, "dilations": [gap] * 2, "strides": [stride] * 2},
        )
        kind = rng.choice(
            ["pointwise"] * 4 + ["depthwise"] * 3 + ["dense", "pool", "join", "add", "gate", "half", "norm"]
        )
        if kind in ("pointwise", "dense"):
            settings, size = (sliding, size) if kind == "dense" else ({"group": 1}, 1)
            lines += [f"{y}c = Conv{attributes(**settings)}({x}, {weight(new, width, size, size)}) {y} = Relu({y}c)"]
            width = new
        elif kind == "depthwise":
            lines += [f"{y} = Conv{attributes(group=width, **sliding)}({x}, {weight(width, 1, size, size)})"]
        elif kind == "pool":
            lines += [f"{y} = MaxPool{attributes(kernel_shape=[size] * 2, **sliding)}({x})"]
        elif kind == "add" and widths[other] == width:
            lines += [f"{y} = Add({x}, {other})"]
        elif kind in ("gate", "norm"):
            mean = f"GlobalAveragePool({x})" if kind == "gate" else f"ReduceMean({x}, channels)"
            lines += [f"{y}m = {mean} {y}s = Sigmoid({y}m) {y} = Mul({x}, {y}s)"]
        elif kind == "half" and width % 2 == 0:
            lines += [f"{y}a, {y}b = Split<axis=1, num_outputs=2>({x}) {y}n = Neg({y}b)"]
            lines += [f"{y} = Concat<axis=1>({y}a, {y}b, {y}n)"]
            width += width // 2
        else:
            lines += [f"{y} = Concat<axis=1>({other}, {x})"]
            width += widths[other]
        widths[y] = width
    return " ".join([*lines, f"y = Conv({y}, {weight(rng.choice([1, 24]), width, 1, 2)})"]), weights


@pytest.mark.parametrize("precision", ["fp32", "int16"])
def test_random_networks_in_narrow_bands(here, precision, monkeypatch):
    for name, value in {
        "_LEAST_BYTES": 0,
        "_LEAST_ROWS": 4,
        "_LEAST_BAND": 3,
        "_BAND_BYTES": 9000,
        "_MOVING": 100,
    }.items():
        monkeypatch.setattr(bands, name, value)
    chained = set()
    for rng in here.cases(30):
        (body, weights), turned = random_network(rng), rng.integers(2)
        path = here.write(picture(body, 2, turned), channels=[1], **weights)
        here.check(path, pictures(rng, 24, [4, 4], turned), precision, ERRORS[precision])
        chained.update(part for label in here.labels if "+" in label for part in label.split(" + "))
    assert chained >= {f"{precision} product", "depthwise convolution", "elementwise"}


def test_parts_are_computed_where_they_are_joined(here):
    (rng,) = here.cases(1)
    body = "a = Conv(x, w) b = Conv(a, w) c = MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(b)"
    text = picture(f"{body} j = Concat<axis=1>(a, b, c) p = Conv(j, v) y = GlobalAveragePool(p)", turned=True)
    path = here.write(text, w=normal(rng, 20, 20, 1, 1), v=normal(rng, 8, 60, 1, 1))
    here.check(path, pictures(rng, 20, [3, 3], True))
    assert "copy" not in here.labels


def test_a_change_of_layout_is_copied_in_squares(everywhere):
    (rng,) = everywhere.cases(1)
    path = everywhere.write(picture("y = Identity(x)", turned=True))
    everywhere.check(path, [*pictures(rng, 7, [3, 3], True), *pictures(rng, 45, [3, 3], True)], within=0)
    assert everywhere.labels == ["transposition"]


def test_a_picture_may_come_as_bytes(everywhere):
    (rng,) = everywhere.cases(1)
    text = """(uint8[N, H, W, 3] x) => (float[n, c, h, w] y, uint8[N, 3, H, W] t) {
        t = Transpose<perm=[0, 3, 1, 2]>(x) f = Cast<to=1>(t) y = Conv(f, w) }"""
    feeds = [{"x": rng.integers(0, 256, (2, 9, width, 3), np.uint8)} for width in (3, 50)]
    everywhere.check(everywhere.write(text, w=normal(rng, 8, 3, 3, 3)), feeds)


def test_arithmetic_on_bytes_is_left_to_onnx_runtime(here):
    text = "(uint8[n] x) => (float[n] y) { s = Add(x, x) y = Cast<to=1>(s) }"
    here.check(here.write(text), [{"x": np.uint8([1, 200, 255])}], left=["Add"])


def test_a_sliver_of_the_work_is_not_worth_a_stretch(here):
    (rng,) = here.cases(1)
    text = picture("a = Conv(x, small) b = Sin(a) y = Conv(b, large)")
    path = here.write(text, small=normal(rng, 24, 24, 1, 1), large=normal(rng, 96, 24, 3, 3))
    here.check(path, pictures(rng, 24, [20, 20]), left=["Identity", "Conv", "Sin"], keeps_all=False)
    assert any("convolution" in label for label in here.labels)


UNSETTLED = {  # ONNX Runtime raises for these, or goes its own way
    'y = AveragePool<kernel_shape=[1, 1], strides=[3, 3], auto_pad="SAME_UPPER">(x)': (1, 3, 9, 9),
    'y = MaxPool<kernel_shape=[1, 1], strides=[2, 2], auto_pad="SAME_UPPER">(x)': (1, 3, 8, 8),
    'y = Resize<mode="cubic">(x, , scales)': (1, 6, 5, 3),
    'y = Resize<mode="linear">(x, , , sizes)': (2, 3, 8, 8),
    "y = ConvTranspose<strides=[2, 2], pads=[1, 1, 1, 1]>(x, w)": (1, 3, 1, 1),
}


@pytest.mark.parametrize("body", UNSETTLED)
def test_what_runtimes_differ_on_is_handed_on(here, body):
    weights = {"scales": np.float32([1, 2, 1.05, 1]), "sizes": [1, 3, 16, 16], "w": np.ones((3, 3, 2, 2), "f")}
    assert here.run(here.write(picture(body), 19, **weights), [{"given": toy.normal(*UNSETTLED[body])}]) == [None]


def test_bands_of_a_picture_one_pixel_wide(here):
    (rng,) = here.cases(1)
    body = "a = Conv(x, w) b = Conv(a, w) c = Conv(b, w) d = Conv(c, w) y = MaxPool<kernel_shape=[3, 1]>(d)"
    here.check(here.write(picture(body), w=normal(rng, 10, 10, 1, 1)), [{"given": normal(rng, 1, 10, 20_000, 1)}])
    assert "fp32 convolution + pooling" in here.labels


@pytest.mark.parametrize("precision", ["fp32", "int16"])
def test_random_networks_in_a_shared_workspace(here, precision):
    """Guard pages give each tensor memory of its own, and so show nothing of results that take an operand's."""

    def run(_, path, instructions, feeds, names):
        model = NativeModel(path, INSTRUCTION_SETS[instructions], 2)
        return [([*map(model.run(feed).get, names)], []) for feed in feeds]

    here.runner = run
    for rng in here.cases(8):
        body, weights = random_network(rng)
        residual = "p = Conv(x, v) q = Conv<pads=[1, 1, 1, 1]>(p, u) r = Conv(q, v) s = Add(r, p)"
        text = picture(residual + re.sub(r"\bx\b", "s", f" {body}"))
        path = here.write(text, channels=[1], v=normal(rng, 24, 24, 1, 1), u=normal(rng, 24, 24, 3, 3) / 70, **weights)
        here.check(path, pictures(rng, 24, [4, 4], more=(6, 150)), precision, ERRORS[precision])


@pytest.mark.parametrize(("precision", "side"), [("int16", 0), ("int16", 2), ("int16", 4), ("int8", 0)])
def test_the_search_foresees_a_layers_error_and_can_take_it_back(here, precision, side, monkeypatch):
    monkeypatch.setattr(precisions, "fastest_method", lambda weights, result, precision: (precision, side))
    (rng,) = here.cases(1)
    path = here.write(picture("y = Conv<pads=[1, 1, 1, 1]>(x, w)"), w=normal(rng, 64, 64, 3, 3))
    feeds = [{"given": normal(rng, 1, 64, 24, 24)} for _ in range(4)]
    job, expected = (
        Job(path, here.folder, read_onnx(path).signature, feeds, here.folder / "store"),
        toy.reference(path, feeds),
    )
    (unit,) = sensitivity.measure(job, precisions.forms(job, precision), 10)
    assert toy.error(expected, here.run(path, feeds, precision, feeds)) == pytest.approx(
        unit.squared_errors[precision] ** 0.5, 0.35
    )
    assert toy.error(expected, here.run(path, feeds, precision, feeds, modes={unit.name: "fp32"})) < ERRORS["fp32"]
