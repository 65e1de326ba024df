import pytest
import toy
from faults.made import write_plan

from hotlap.backends.onnxruntime import BASELINE


@pytest.fixture
def plan(tmp_path):
    return write_plan(tmp_path / "m.lap")


@pytest.fixture(params=[BASELINE, toy.OPENVINO.varied("2 streams", {"streams": 2})], ids=lambda recipe: recipe.backend)
def plan_on_each_backend(tmp_path, request):
    return write_plan(tmp_path / "m.lap", request.param)
