"""Which samples an export is checked on, and what is cached when it cannot be made."""

import time

import numpy as np
import pytest

import hotlap
from hotlap.backends.request import DeviceRequest
from hotlap.errors import CheckError, DeviceError

torch = pytest.importorskip("torch")
nn = torch.nn

from hotlap.model.pytorch import conversion  # noqa: E402
from hotlap.model.pytorch.inputs import read_inputs  # noqa: E402
from hotlap.model.pytorch.loading import open_module  # noqa: E402
from hotlap.sources.module.staging import stage  # noqa: E402


class OffWhenExported(nn.Module):
    """By `error`, on inputs over 100."""

    def __init__(self, error):
        super().__init__()
        self.error, self.training = error, False

    def forward(self, x):
        exported = torch.jit.is_tracing() or torch.compiler.is_exporting()
        return x * (1 + (x > 100) * (self.error if exported else 0.0))


@pytest.fixture
def tracer_only(monkeypatch):
    monkeypatch.delitem(conversion.EXPORTERS, "dynamo")


def with_one_large(count, at):
    samples = list(torch.randn(count, 1, 2))
    samples[at] = torch.full((1, 2), 1000.0)
    return samples


@pytest.mark.parametrize("kept_bytes", [1 << 20, 100])
def test_every_sample_is_checked(tmp_path, tracer_only, monkeypatch, kept_bytes):
    monkeypatch.setattr("hotlap.model.pytorch.profile._KEPT_BYTES", kept_bytes)
    module, samples = OffWhenExported(1.0), with_one_large(1100, 1050)
    with pytest.raises(CheckError, match="error"):
        hotlap.export(module, samples, tmp_path / "model.onnx")
    torch.testing.assert_close(hotlap.load(module, samples)(samples[1050]), samples[1050])


def test_the_reported_error_covers_every_sample(tmp_path):
    module, samples = OffWhenExported(5e-5), with_one_large(40, 30)
    assert hotlap.export(module, samples, tmp_path / "model.onnx").error == pytest.approx(5e-5, rel=0.01)
    assert hotlap.load(module, samples).report["error"] == pytest.approx(5e-5, rel=0.01)


@pytest.mark.slow
def test_every_sample_is_checked_in_a_program(tmp_path):
    pytest.importorskip("executorch")
    with pytest.raises(CheckError, match="differs from eager mode"):
        hotlap.export(OffWhenExported(1.0), with_one_large(40, 30), tmp_path / "model.pte")


def test_samples_that_are_left_unread_are_in_the_report(tmp_path, monkeypatch):
    monkeypatch.setattr("hotlap.model.pytorch.examples.MAX_EXAMPLES", 20)
    module, note = nn.Linear(2, 2).eval(), "Only the first 20 examples were read."
    endless = (torch.randn(1, 2) for _ in iter(int, 1))
    assert note in hotlap.load(module, endless).report["notes"]
    assert note in hotlap.export(module, endless, tmp_path / "model.onnx").notices
    assert not hotlap.load(module, list(torch.randn(20, 1, 2))).report["notes"]


def test_a_long_array_is_sampled_over_its_whole_length(tmp_path):
    rows, opened = np.arange(2_000_000, dtype=np.float32)[:, None], open_module(nn.Linear(1, 1).eval())
    np.save(tmp_path / "rows.npy", rows)
    for inputs in (read_inputs(opened, tmp_path / "rows.npy"), read_inputs(opened, rows, batch=1)):
        counts, _ = np.histogram([call.args[0].item() for call in inputs.calls], 10, (0, len(rows)))
        assert counts.sum() == 10_000 and counts.min() > 800
        assert inputs.notes == ["Read 10,000 of the 2,000,000 samples, picked at random."]


def staged(module, samples, **keywords):
    opened = open_module(module)
    return stage(opened, read_inputs(opened, samples).calls, DeviceRequest(), **keywords)


def test_an_export_that_there_was_no_time_for_is_made_by_the_next_attempt():
    module, x = nn.Linear(2, 2).eval(), torch.randn(1, 2)
    hurried = staged(module, x, deadline=time.monotonic())
    assert "time" in hurried.no_onnx and hurried.provisional and not hurried.stand_ins
    whole = staged(module, x)
    assert whole.onnx and not whole.provisional and whole.digest != hurried.digest
    assert staged(module, x, deadline=time.monotonic()).digest == whole.digest


def test_with_no_time_to_find_the_conditions_on_sizes_only_tried_sizes_are_covered(monkeypatch):
    class Sized(nn.Module):
        def forward(self, x):
            return x * 2 if x.shape[0] > 40 else x + 1

    module, samples = Sized().eval(), [torch.randn(2, 4), torch.randn(9, 4)]
    monkeypatch.setattr(conversion, "CAPTURE_SECONDS", 10_000)
    hurried = staged(module, samples, deadline=time.monotonic() + 5000)
    assert hurried.provisional and hurried.live.interface.limits == {"batch": (1, 9)}
    assert staged(module, samples).live.interface.limits == {"batch": (1, 40)}


@pytest.mark.parametrize(
    "fault",
    [
        MemoryError(),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
        DeviceError("This needs onnxscript"),
        ImportError("libfoo.so"),
    ],
)
def test_a_failure_that_can_be_repaired_is_not_cached(monkeypatch, fault):
    def failing(*_, **__):
        raise fault

    module, x = nn.Linear(2, 2).eval(), torch.randn(1, 2)
    with monkeypatch.context() as broken:
        broken.setattr(torch.onnx, "export", failing)
        broken.setattr(torch.export, "export", failing)
        assert "eager" in repr(hotlap.load(module, x))
    assert "ort default" in repr(hotlap.load(module, x))
