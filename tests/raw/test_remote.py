"""Raw samples are decoded here, and a target gets only arrays."""

import pytest
from raw import repositories as made
from remote.conftest import devicefarm  # noqa: F401 - a fixture

pytestmark = pytest.mark.slow


def test_tune_run_and_bench_on_a_target(devicefarm, classifier, tmp_path):  # noqa: F811
    texts, file, plan = made.sentences(12), tmp_path / "t.txt", tmp_path / "m.lap"
    file.write_text("\n".join(texts))
    made.command(
        "tune", classifier, "--samples", file, "--budget", 2, "--tolerance", 1e-4, "-o", plan, *devicefarm.python_flags
    )
    expected = pytest.approx(made.logits_by_transformers(classifier, texts), abs=1e-3)
    assert made.run(plan, file, tmp_path / "o.npz")["logits"] == expected
    assert made.run(plan, file, tmp_path / "o.npz", "--batch", 5, *devicefarm.python_flags)["logits"] == expected
    timed = made.command("bench", plan, "--samples", file, "--batch", 4, "--inferences", 4, *devicefarm.python_flags)
    assert (timed["target"], timed["shapes"]["input_ids"][0]) == (devicefarm.address, 4)
