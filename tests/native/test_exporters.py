"""Models as their exporters write them, at other sizes than the example's."""

import warnings

import numpy as np
import pytest
import toy

pytestmark = pytest.mark.slow
torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 96}
SPEECH = {"conv_dim": (32, 32), "conv_stride": (5, 2), "conv_kernel": (10, 3), "num_conv_pos_embeddings": 16}
WHISPER = {"d_model": 48, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 100, "num_mel_bins": 16}
POSITIONS = {"Equal", "Not", "Cast", "CumSum", "Mul", "Add", "GatherElements"}
MODELS = {  # the class, its settings, and what may be left to ONNX Runtime
    "bert": ("BertModel", SMALL, ()),
    "distilbert": ("DistilBertForSequenceClassification", {"dim": 48, "n_layers": 2, "hidden_dim": 96}, ()),
    "roberta": ("RobertaForSequenceClassification", SMALL, POSITIONS),
    "mpnet": ("MPNetModel", SMALL, POSITIONS),
    "vit": ("ViTForImageClassification", {**SMALL, "image_size": 32, "patch_size": 8}, ()),
    "whisper": ("WhisperModel", WHISPER, ()),
    "wav2vec2": ("Wav2Vec2ForCTC", SMALL | SPEECH, ()),
}


class FirstOutput(torch.nn.Module):
    def __init__(self, inner, names):
        super().__init__()
        self.inner, self.names = inner, names

    def forward(self, *inputs):
        return (self.inner(**dict(zip(self.names, inputs, strict=True))) if self.names else self.inner(*inputs))[0]


def call(name, batch, length):
    if name in ("vit", "whisper", "wav2vec2"):
        key, shape = {"vit": ("pixel_values", (3, 32, 32)), "whisper": ("input_features", (16, 200))}.get(
            name, ("input_values", (40 * length + 100,))
        )
        return {key: toy.normal(batch, *shape)}
    rng = np.random.default_rng(length)
    mask = np.arange(length) < rng.integers(1, length + 1, (batch, 1))
    return {"input_ids": np.where(mask, rng.integers(3, 100, mask.shape), 1), "attention_mask": mask.astype(np.int64)}


def exported(bench, module, feed, dynamo, axes):
    path, example = bench.folder / "model.onnx", tuple(map(torch.from_numpy, feed.values()))
    if dynamo:
        settings = {"dynamic_shapes": ((dict.fromkeys(axes, torch.export.Dim.AUTO),) * len(feed),), "verbose": False}
    else:
        settings = {"dynamic_axes": {name: {at: f"axis{at}" for at in axes} for name in feed}, "opset_version": 14}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module.eval(), example, path, input_names=list(feed), dynamo=dynamo, **settings)
    return path


def check(bench, path, feeds, left=()):
    rewriter, expected = toy.rewriter(path, feeds), toy.reference(path, feeds)
    cleaned = bench.folder / rewriter.make(
        [step for step in rewriter.survey().exact_rewrites if step["name"] != "trim"]
    )
    for precision, within in (("fp32", 1e-5), ("int16", 3e-3)):
        results = bench.run(cleaned, feeds, precision, keeps_all=False)
        assert set(bench.left) <= set(left)
        assert max(toy.error([want], [got]) for want, got in zip(expected, results, strict=True)) < within


@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
@pytest.mark.parametrize("name", MODELS)
def test_an_encoder(here, name, dynamo):
    kind, settings, left = MODELS[name]
    kind, attention = getattr(transformers, kind), "sdpa" if name != "mpnet" and (len(name) + dynamo) % 2 else "eager"
    torch.manual_seed(0)
    vocabulary = {} if name in ("vit", "whisper") else {"vocab_size": 100}
    model = kind(kind.config_class(**settings, **vocabulary, attn_implementation=attention))
    for weight in model.parameters():  # or attention would be nearly uniform
        weight.data += 0.08 * torch.randn_like(weight)
    feeds = [call(name, *size) for size in ((2, 11), (1, 1), (1, 130), (5, 17))]
    module = FirstOutput(model.encoder if name == "whisper" else model, list(feeds[0]))
    check(here, exported(here, module, feeds[0], dynamo, [0] if name in ("vit", "whisper") else [0, 1]), feeds, left)
    assert sum("attention" in label for label in here.labels) == (1 if name == "whisper" else 2)
    if name in ("distilbert", "roberta"):
        assert here.labels.count("fp32 attention, skipping") == 2


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_stacked_bidirectional_layers(here, kind):
    torch.manual_seed(0)
    module = FirstOutput(getattr(torch.nn, kind)(30, 40, num_layers=2, bidirectional=True, batch_first=True), ())
    feeds = [{"x": toy.normal(batch, length, 30)} for batch, length in ((1, 5), (3, 1), (8, 20))]
    check(here, exported(here, module, feeds[0], False, [0, 1]), feeds)


STAGES = {"hidden_sizes": [24, 32, 40, 48], "depths": [1, 1, 1, 1]}
HEADS = {"num_attention_heads": [1, 2, 2, 4], "decoder_hidden_size": 32}
PICTURES = {
    "resnet": ("ResNetForImageClassification", {**STAGES, "embedding_size": 24}),
    "regnet": ("RegNetForImageClassification", {**STAGES, "groups_width": 8}),
    "convnext": ("ConvNextForImageClassification", {**STAGES, "layer_scale_init_value": 1.0}),
    "mobilenet": ("MobileNetV2ForImageClassification", {"depth_multiplier": 0.25, "initializer_range": 0.2}),
    "segformer": ("SegformerForSemanticSegmentation", STAGES | HEADS),
}


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("name", PICTURES)
def test_vision_models_run_whole_at_any_size(here, name, dynamo):
    kind, settings = PICTURES[name]
    torch.manual_seed(0)
    model = getattr(transformers, kind)
    feeds = [{"x": toy.normal(batch, 3, *size)} for batch, size in ((2, (96, 128)), (1, (64, 64)), (3, (160, 96)))]
    path = exported(here, FirstOutput(model(model.config_class(**settings)), None), feeds[0], dynamo, (0, 2, 3))
    check(here, path, feeds)


OLDER = {  # as each tool spells a layer, at an opset that it writes
    "caffe": (7, """c = Conv<pads=[1, 1, 1, 1]>(x, w) n = BatchNormalization<spatial=1>(c, one, b, b, one) r = Relu(n)
        p = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[0, 0, 1, 1]>(r) d = Dropout(p) y = Sum(d, p)"""),
    "darknet": (9, """c = Conv<auto_pad="SAME_LOWER">(x, w, b) r = LeakyRelu<alpha=0.1>(c)
        y = Upsample<mode="nearest">(r, twice)"""),
    "linear upsampling": (9, 'c = Conv(x, w, b) y = Upsample<mode="linear">(c, twice)'),
    "resize": (10, 'c = Conv(x, w, b) r = Clip<min=0.0, max=6.0>(c) y = Resize<mode="nearest">(r, twice)'),
    "linear resize": (10, 'c = Conv(x, w, b) y = Resize<mode="linear">(c, twice)'),
    "tensorflow": (9, """a = Transpose<perm=[0, 2, 3, 1]>(x) p = Pad<pads=[0, 0, 0, 0, 0, 1, 1, 0]>(a)
        t = Transpose<perm=[0, 3, 1, 2]>(p) c = Conv<strides=[2, 2]>(t, w) u = Transpose<perm=[0, 2, 3, 1]>(c)
        s = Add(u, b) m = ReduceMean<axes=[1, 2]>(s) g = Sigmoid(m) y = Mul(s, g)"""),
    "keras": (13, """s = Shape(x) t = Slice(s, start, two) u = Cast<to=1>(t) v = Cast<to=7>(u)
        z = Concat<axis=0>(v, rest) r = Reshape(x, z) c = Conv<pads=[1, 1, 1, 1]>(r, w)
        m = ReduceMean<axes=[1, 3]>(c) d = Sub(c, m) y = InstanceNormalization(d, one, b)"""),
    "paddle": (11, """c = Conv(x, w) k = Reshape(b, column) s = Add(c, k) t = Add(s, three) u = Clip(t, zero, six)
        v = Mul(s, u) y = Div(v, six)"""),
}  # fmt: skip


@pytest.mark.parametrize("name", OLDER)
def test_older_files(here, name):
    opset, body = OLDER[name]
    weights = {"w": toy.normal(32, 32, 3, 3), "b": toy.normal(32), "one": np.ones(32, "f"), "column": [1, -1, 1, 1]}
    weights |= {"twice": np.float32([1, 1, 2, 2]), "zero": np.float32(0), "three": np.float32(3), "six": np.float32(6)}
    weights |= {"start": [0], "two": [2], "rest": [-1, 4]}
    path = here.write(f"(float[n, 32, H, W] x) => (float[n, c, h, w] y) {{ {body} }}", opset, **weights)
    check(here, path, [{"x": toy.normal(1, 32, *size)} for size in ((9, 12), (20, 7))])
