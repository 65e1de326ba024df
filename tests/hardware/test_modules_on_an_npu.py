"""A PyTorch module on a Ryzen AI NPU with no search. The NPU computes in bf16, and takes only fixed shapes."""

import pytest
from hardware import compilers
from hardware.machines import RTX, RYZEN_AI

import hotlap
from hotlap.errors import DeviceError, InputError

torch = pytest.importorskip("torch")


@pytest.fixture
def npu(machine, vendor_runtime):
    machine(RYZEN_AI["Strix"])
    torch.manual_seed(0)
    return vendor_runtime("VitisAI", VitisAI=compilers.ryzen_ai)


def classifier():
    layers = torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU(), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()
    return torch.nn.Sequential(*layers, torch.nn.Linear(8, 100)).eval()


def opset_of(call):
    return next(entry.version for entry in call.graph.opset_import if not entry.domain)


@pytest.mark.parametrize("count", [1, 20])
def test_the_commonest_shape_runs_there_and_others_in_eager_mode(npu, count):
    module, samples = classifier(), [torch.randn(2, 3, 8, 8) for _ in range(count)]
    loaded = hotlap.load(module, [torch.randn(2, 3, 9, 9)] * (count > 1) + samples, device="npu")
    assert (loaded.report["device"], loaded.report["lower_precision"]) == ("npu:0", "bf16")
    assert 1e-4 < loaded.report["error"] < 0.05 and opset_of(npu.calls[0]) == 17
    with torch.no_grad():
        x = torch.randn(2, 3, 8, 8)
        assert 1e-4 < (loaded(x) - module(x)).norm() / module(x).norm() < 0.02
        for other in (torch.randn(3, 3, 8, 8), torch.randn(2, 3, 9, 9)):
            assert torch.equal(loaded(other), module(other))
    assert list(loaded.calls.values()) == [1, 2]


def test_an_npu_that_is_wrong_beyond_its_rounding_is_refused(npu, tmp_path):
    module, samples = classifier(), [torch.randn(2, 3, 8, 8)]
    another = hotlap.export(classifier(), samples, tmp_path / "another.onnx").path
    npu.behaviour["VitisAIExecutionProvider"] = lambda call: setattr(call, "model", another)
    with pytest.raises(DeviceError, match="differs from the CPU"):
        hotlap.load(module, samples, device="npu")


def test_the_opset_can_be_chosen(npu, model):
    module, samples = classifier(), [torch.randn(2, 3, 8, 8)]
    for opset in (13, 18):
        hotlap.load(module, samples, device="npu", opset=opset)
    assert [opset_of(call) for call in npu.calls] == [13, 18]
    with pytest.raises(InputError, match="opset must be from 11"):
        hotlap.load(module, samples, device="npu", opset=7)
    with pytest.raises(InputError, match="keeps its own"):
        hotlap.load(model, opset=17)


def test_a_module_that_needs_a_later_opset_than_amd_recommends_gets_it(npu):
    module = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Fold((3, 3), 2)).eval()  # Col2Im is new in 18
    assert hotlap.load(module, [torch.randn(1, 4, 4)], device="npu").report["device"] == "npu:0"
    assert opset_of(npu.calls[0]) == 18


def test_a_gpu_keeps_the_batch_axis_open_and_may_round_to_tf32(machine, vendor_runtime):
    machine(RTX)
    vendor_runtime(
        "Tensorrt", "CUDA", Tensorrt=lambda call: setattr(call, "model", compilers.in_bf16(compilers.read(call)))
    )
    loaded = hotlap.load(classifier(), [torch.randn(2, 3, 8, 8)], provider="tensorrt")
    loaded(torch.randn(5, 3, 8, 8))
    assert loaded.report["error"] > 1e-4 and list(loaded.calls.values()) == [1, 0]


def test_inspect_gives_the_npu_a_fixed_export_too(npu):
    module, x = classifier(), torch.randn(2, 3, 8, 8)
    assert hotlap.inspect(module, [x], device="npu")["device"] == "npu:0"
