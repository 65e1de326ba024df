"""A target runs a plan's code, and a named module, on the same terms as this machine."""

import numpy as np
import pytest
from remote.commands import hotlap

import hotlap as library

torch = pytest.importorskip("torch")


@pytest.mark.slow
def test_ones_own_code_runs_on_a_target_and_anothers_needs_the_flag(ssh, tmp_path, monkeypatch):
    class Bessel(torch.nn.Module):
        def forward(self, x):
            return torch.special.bessel_j0(x)

    plan = library.load(Bessel().eval(), torch.ones(1, 4)).save(tmp_path / "m.lap")
    np.savez(tmp_path / "x.npz", x=np.zeros((1, 4), np.float32))
    arguments = ["run", plan, "--samples", tmp_path / "x.npz", "-o", tmp_path / "y.npz", *ssh.python_flags]
    hotlap(*arguments)
    assert np.load(tmp_path / "y.npz")["output"].tolist() == [[1, 1, 1, 1]]
    monkeypatch.setenv("HOTLAP_TRUST_DIR", str(tmp_path / "theirs"))
    assert "--allow-code" in hotlap(*arguments, status=2)["failure"]
    hotlap(*arguments, "--allow-code")


@pytest.mark.slow
def test_a_module_goes_to_a_target_with_its_weights(ssh, tmp_path):
    (tmp_path / "nets.py").write_text("import torch\ndef net(): return torch.nn.Linear(2, 1)")
    torch.save({"weight": torch.tensor([[2.0, 3.0]]), "bias": torch.tensor([0.5])}, tmp_path / "w.pt")
    np.savez(tmp_path / "x.npz", input=np.float32([[1, 2]]))
    arguments = ["run", "nets.py:net", "--samples", "x.npz", "-o", "y.npz", *ssh.python_flags]
    assert "untrained" in hotlap(*arguments, status=2, cwd=tmp_path)["failure"]
    hotlap(*arguments, "--weights", "w.pt", cwd=tmp_path)
    assert np.load(tmp_path / "y.npz")["output"].tolist() == [[8.5]]
