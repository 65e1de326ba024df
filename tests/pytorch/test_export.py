import collections
import copy
import dataclasses
import random
import threading

import numpy as np
import onnx
import pytest

import hotlap
from hotlap.api.export import export
from hotlap.errors import CheckError, InputError
from hotlap.system.runtimes import import_runtime

torch = pytest.importorskip("torch")
nn = torch.nn


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.fixture
def path(tmp_path):
    torch.manual_seed(0)
    return tmp_path / "model.onnx"


def run(path, **feed):
    session = import_runtime("onnxruntime").InferenceSession(str(path))
    return session.run(None, {name: value.numpy() for name, value in feed.items()})


def assert_matches(module, path, **feed):
    with torch.no_grad():
        expected = module(**feed)
    torch.testing.assert_close(run(path, **feed)[0], expected.numpy(), rtol=1e-4, atol=1e-5)


def test_the_batch_axis_is_dynamic_and_names_come_from_forward(path):
    module = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)).eval()
    result = export(module, torch.randn(1, 4), path)
    assert (result.inputs, result.outputs, result.opset) == ({"input": ["batch", 4]}, ["output"], 18)
    assert len(result.checked_sizes["batch"]) > 1
    assert [file.name for file in path.parent.iterdir()] == ["model.onnx"]
    onnx.checker.check_model(path, full_check=True)
    assert {weight.name for weight in onnx.load(path).graph.initializer} == module.state_dict().keys()
    assert_matches(module, path, input=torch.randn(7, 4))


def test_a_batch_size_frozen_by_len_is_caught(path):
    module = Function(lambda x: x.reshape(len(x), -1))
    assert not export(module.eval(), torch.randn(1, 2, 4), path).notices
    assert_matches(module, path, x=torch.randn(3, 2, 4))
    assert_matches(module, path, x=torch.randn(9, 2, 4))


def test_an_axis_that_varies_among_the_samples_is_dynamic(path):
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(4, 4, batch_first=True)

        def forward(self, x):
            out, _ = self.lstm(x)
            return out * x[..., :1].expand_as(out)

    module = Gated().eval()
    result = export(module, [torch.randn(1, 3, 4), torch.randn(1, 5, 4)], path)
    assert result.inputs == {"x": ["batch", "x_axis1", 4]}
    assert_matches(module, path, x=torch.randn(2, 11, 4))


def test_shapes_beside_a_sample_make_an_axis_dynamic(path):
    module = nn.Conv2d(3, 4, 3).eval()
    result = export(module, torch.randn(1, 3, 8, 8), path, shapes={"input": "1x3x12x12"})
    assert result.inputs == {"input": ["batch", 3, "input_axis2", "input_axis3"]}
    assert_matches(module, path, input=torch.randn(2, 3, 9, 15))


def test_a_state_has_its_batch_on_another_axis(path):
    class Stepper(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = nn.GRU(4, 6, batch_first=True)

        def forward(self, x, state):
            return self.gru(x, state)[1]

    module = Stepper().eval()
    result = export(module, (torch.randn(1, 5, 4), torch.randn(1, 1, 6)), path)
    assert result.inputs == {"x": ["batch", 5, 4], "state": [1, "batch", 6]}
    assert_matches(module, path, x=torch.randn(4, 5, 4), state=torch.randn(1, 4, 6))


def test_a_layer_that_takes_the_sequence_first(path):
    result = export(nn.LSTM(4, 8).eval(), torch.randn(6, 1, 4), path)
    assert result.inputs == {"input": ["input_axis0", "batch", 4]}
    assert run(path, input=torch.randn(9, 3, 4))[0].shape == (9, 3, 8)


def test_training_mode_is_announced_and_the_caller_sees_no_change(path):
    module = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))
    sample, before = torch.randn(8, 4), copy.deepcopy(module.state_dict())

    def process_state():
        switches = torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision(), torch.get_num_threads()
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist(), switches

    state = process_state()
    result = export(module, sample, path)
    assert process_state() == state
    assert any("eval mode" in notice for notice in result.notices)
    assert all(part.training for part in module.modules())
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert_matches(module.eval(), path, input=sample)


def test_keyword_optional_nested_and_constant_arguments(path):
    @dataclasses.dataclass
    class Result:
        scores: torch.Tensor
        extras: dict

    class Many(nn.Module):
        def forward(self, x, pair, unused=None, mask=None, *, scale=1.0, mode="sum"):
            total = (x + pair[0] - pair[1]) * scale
            return Result(total * mask, {"none": None, "count": 3, "rows": x.shape[0], "x": x})

    x, a, b, mask = torch.randn(4, 2, 3)
    sample = {"x": x, "pair": (a, b), "unused": x, "mask": mask, "scale": 2.0}
    result = export(Many(), sample, path)
    assert list(result.inputs) == ["x", "pair_0", "pair_1", "unused", "mask"]
    assert result.outputs == ["scores", "extras_rows", "extras_x"]
    x, a, b, mask = torch.randn(4, 5, 3)
    scores, rows, same = run(path, x=x, pair_0=a, pair_1=b, unused=x, mask=mask)
    np.testing.assert_allclose(scores, (x + a - b) * 2 * mask, rtol=1e-5)
    assert rows == 5
    np.testing.assert_array_equal(same, x)


def test_names_opset_and_static_axes_can_be_chosen(path):
    pair = collections.namedtuple("Pair", "low high")
    module = Function(lambda x: pair(x - 1, x + 1))
    export(module, torch.randn(2, 3), path, input_names=["a"], output_names=["b", "c"], opset=14, dynamic=False)
    model = onnx.load(path)
    assert [value.name for value in (*model.graph.input, *model.graph.output)] == ["a", "b", "c"]
    assert [axis.dim_value for axis in model.graph.input[0].type.tensor_type.shape.dim] == [2, 3]
    assert model.opset_import[0].version == 14


def test_shapes_stand_in_for_samples_with_indices_inside_their_table(path):
    class Text(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(5, 4)

        def forward(self, words, attention_mask):
            return self.table(words) * attention_mask[..., None]

    module = Text().eval()
    export(module, None, path, shapes={"words": (1, 16), "attention_mask": (1, 16)})
    assert_matches(module, path, words=torch.randint(5, (3, 16)), attention_mask=torch.randint(2, (3, 16)))


def by_item(x):
    return x * 2 if x.abs().max().item() < 1000 else x


def through_a_buffer(x):
    total = torch.zeros(2)
    total[0] = x.abs().sum()
    return x * 2 if total[0] < 1000 else x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if x.abs().sum() < 1000 else x,
        by_item,
        through_a_buffer,
        lambda x: x * 2 if len(x[x > 1000]) == 0 else x,
    ],
)
def test_a_branch_on_a_value_is_refused_though_every_sample_takes_the_same_side(path, function):
    path.write_bytes(b"earlier")
    with pytest.raises(CheckError, match=r"Python value at test_export\.py:\d+.*branch"):
        export(Function(function), torch.randn(2, 4), path)
    assert path.read_bytes() == b"earlier"
    assert len(list(path.parent.iterdir())) == 1


def test_torch_cond_keeps_both_branches(path):
    module = Function(lambda x: torch.cond(x.sum() > 0, lambda x: x * 2, lambda x: x - 1, (x,)))
    assert export(module, torch.ones(2, 4), path).exporter == "dynamo"
    np.testing.assert_array_equal(run(path, x=-torch.ones(3, 4))[0], np.full((3, 4), -2))


@pytest.mark.parametrize("size", [lambda x: x.shape[0], len])
def test_a_branch_on_a_size_far_from_the_samples_names_the_axis(path, size):
    with pytest.raises(CheckError, match=r"axis 0 of 'x' \(batch\) has size 41"):
        export(Function(lambda x: x * 2 if size(x) > 40 else x + 1), torch.randn(2, 4), path)
    assert not path.exists()


def test_a_check_on_a_fixed_size_is_no_obstacle(path):
    def checked(x):
        assert x.shape[1] == 4
        return x + 1

    assert export(Function(checked), torch.randn(2, 4), path).exporter == "torchscript"
    assert_matches(Function(checked), path, x=torch.randn(50, 4))


def test_an_operator_that_neither_exporter_has_is_named(path):
    with pytest.raises(CheckError, match=r"operator aten.{1,2}special_bessel_j0"):
        export(Function(torch.special.bessel_j0), torch.randn(2, 4), path)


def test_large_right_outputs_pass_and_tiny_wrong_ones_fail(path):
    layer = nn.Linear(64, 64).eval()
    layer.bias.data.fill_(1000)
    assert export(layer, torch.randn(2, 64), path).error < 1e-6

    def wrong_when_exported(x):
        return x * (2e-6 if torch.jit.is_tracing() or torch.compiler.is_exporting() else 1e-6)

    with pytest.raises(CheckError, match="error 1 in 'output'"):
        export(Function(wrong_when_exported), torch.randn(2, 4), path)


def test_a_module_with_state_is_refused(path):
    class Running(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x):
            self.total += x.sum(0)
            return x + self.total

    module = Running().eval()
    with pytest.raises(CheckError, match="keeps state"):
        export(module, torch.randn(2, 4), path)
    assert not module.total.any()


def test_a_random_output_is_called_unchecked(path):
    result = export(Function(lambda x: {"same": x + 1, "noisy": x + torch.rand_like(x)}), torch.randn(2, 4), path)
    assert any("'noisy' is random" in notice for notice in result.notices)


def test_a_module_that_deepcopy_refuses_and_that_writes_its_input(path):
    with pytest.warns(FutureWarning):
        module = nn.Sequential(nn.ReLU(inplace=True), nn.utils.weight_norm(nn.Linear(4, 2))).eval()
    module.lock = threading.Lock()
    sample = -torch.ones(2, 4)
    export(module, sample, path)
    assert (sample == -1).all()
    assert_matches(module, path, input=torch.randn(3, 4))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_module(path):
    module = nn.Sequential(nn.Linear(4, 2), nn.Tanh()).eval()
    export(torch.jit.script(module), torch.randn(1, 4), path)
    assert_matches(module, path, input=torch.randn(3, 4))


def test_weights_too_large_for_one_file_go_beside_it(path, monkeypatch):
    monkeypatch.setattr("hotlap.model.pytorch.finishing.INLINE_WEIGHTS_LIMIT", 100)
    module = nn.Linear(64, 64).eval()
    export(module, torch.randn(1, 64), path)
    assert sorted(file.name for file in path.parent.iterdir()) == ["model.onnx", "model.onnx.data"]
    assert_matches(module, path, input=torch.randn(3, 64))


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        (None, {}, "Give samples, or shapes"),
        ([], {}, "empty"),
        ({"wrong": np.zeros((1, 4))}, {}, "does not fit forward"),
        ((np.zeros((1, 4)), np.zeros((1, 4))), {}, "does not fit forward"),
        (np.zeros((1, 5)), {}, "module itself fails"),
        (np.full((1, 4), 1e300), {}, "too large"),
        (np.zeros((1, 4)), {"opset": 99}, "opset"),
        (np.zeros((1, 4)), {"input_names": ["a", "b"]}, "has 1 inputs"),
        (np.zeros((1, 4)), {"input_names": ["a"], "output_names": ["a"]}, "must all differ"),
        (None, {"shapes": {"wrong": (1, 4)}}, "do not fit forward"),
    ],
)
def test_bad_input_is_named(path, samples, options, message):
    with pytest.raises(InputError, match=message):
        export(nn.Linear(4, 2).eval(), samples, path, **options)
    assert not list(path.parent.iterdir())


@pytest.mark.slow
def test_a_hugging_face_model(path):
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(
        vocab_size=50, hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=32
    )
    model = transformers.BertModel(config).eval()

    def call(batch, length):
        mask = torch.ones(batch, length, dtype=torch.int64)
        return {"input_ids": torch.randint(50, (batch, length)), "attention_mask": mask}

    result = export(model, [call(1, 8), call(1, 12)], path)
    assert result.outputs == ["last_hidden_state", "pooler_output"]
    padded = call(3, 20)
    padded["attention_mask"][1, 7:] = 0  # the samples' masks hide nothing, which the model's code treats specially
    np.testing.assert_allclose(run(path, **padded)[0], model(**padded).last_hidden_state.detach(), atol=1e-4)


@pytest.mark.parametrize("opset", [11, 18])
def test_a_nan_that_max_pooling_would_drop_is_refused(tmp_path, opset):
    import onnxruntime

    module, x = nn.Sequential(nn.Conv2d(1, 1, 1), nn.MaxPool2d(2)).eval(), torch.randn(2, 1, 4, 4)
    session = onnxruntime.InferenceSession(export(module, x[:1], tmp_path / "m.onnx", opset=opset).path)
    torch.testing.assert_close(torch.from_numpy(session.run(None, {"input": x.numpy()})[0]), module(x).detach())
    x[1, 0, 0, 1] = float("nan")
    with pytest.raises(Exception, match="hotlap_limit"):
        session.run(None, {"input": x.numpy()})


@pytest.mark.parametrize("suffix", ["onnx", pytest.param("pte", marks=pytest.mark.slow)])
def test_max_pooling_keeps_what_the_module_makes_not_finite(tmp_path, suffix):
    if suffix == "pte":
        pytest.importorskip("executorch")
    module, x = Function(lambda x: torch.max_pool2d((x + 9).log(), 2, 2)), torch.randn(1, 1, 4, 4)
    exported = hotlap.load(export(module, x, tmp_path / f"m.{suffix}").path)
    x[0, 0, 0, 1], x[0, 0, 2:, 2:] = -10, -9
    torch.testing.assert_close(exported(x), module(x), equal_nan=True)
    x[0, 0, 0, 1] = float("nan")
    with pytest.raises(InputError):
        exported(x)


@pytest.mark.parametrize("suffix", ["onnx", pytest.param("pte", marks=pytest.mark.slow)])
@pytest.mark.parametrize("is_number", [False, True])
def test_max_pooling_keeps_a_constant_that_is_not_finite(tmp_path, suffix, is_number):
    if suffix == "pte":
        pytest.importorskip("executorch")
    mask, x = torch.zeros(1, 1, 8, 8), torch.randn(1, 1, 8, 8)
    mask[0, 0, 0, 1], mask[0, 0, 2:4, 2:4] = torch.nan, -torch.inf
    spoil = (lambda x: torch.cat([x, x.relu() * torch.inf])) if is_number else (lambda x: x + mask)
    module = Function(lambda x: torch.max_pool2d(spoil(x), 2, 2))
    exported = hotlap.load(export(module, x, tmp_path / f"m.{suffix}").path)
    torch.testing.assert_close(exported(x), module(x), equal_nan=True)


def test_a_pool_that_can_meet_no_nan_stays_as_it_is(path):
    export(nn.Sequential(nn.Conv2d(1, 1, 1), nn.ReLU(), nn.MaxPool2d(2)).eval(), torch.randn(1, 1, 4, 4), path)
    assert [node.op_type for node in onnx.load(path).graph.node].count("MaxPool") == 1


@pytest.mark.slow
def test_a_program_fails_on_the_maximum_of_nothing(tmp_path):
    pytest.importorskip("executorch")
    module, x = Function(lambda x: x[x > 0].max()), torch.randn(1, 16)
    exported = hotlap.load(export(module, x, tmp_path / "m.pte").path)
    assert exported(x) == module(x)
    with pytest.raises(InputError):
        exported(-x.abs())
