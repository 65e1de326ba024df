"""Every change that alters a module's answers is seen, and nothing else is taken for one."""

import collections
import copy
import gc
import io
import os
import sys
import types

import numpy as np
import pytest

torch = pytest.importorskip("torch")
nn = torch.nn

from hotlap.model.pytorch import writes  # noqa: E402
from hotlap.programs.snapshot import Snapshot  # noqa: E402

SCRIPT = """
import functools, torch
import snapshot_settings as settings

SCALE, DEEP, ACTIVE, HELPED, TABLE, SHIFT = 1, 1, 1, 1, {"gain": [1]}, torch.zeros(4)
weight = UNREAD = AT_BUILD = 4

class Limits:
    top = 1

def helper(x, module, extra=[0]):
    return x * DEEP + extra[0] + module.for_the_helper[0]

def make():
    gain = 1
    def setter(value):
        nonlocal gain
        gain = value
    return lambda x: x * gain, setter

class Tool:
    def apply(self, x):
        return x * HELPED

class Net(torch.nn.Linear):
    shared = [1]

    def __init__(self):
        super().__init__(AT_BUILD, 4)
        (self.gain, self.set_gain), self.tool, self.for_the_helper = make(), Tool(), [0]
        self.inner = torch.nn.TransformerEncoderLayer(4, 1, 4, activation=functools.partial(lambda k, x: x * ACTIVE, 1))
        self.row, self.ids = [1.0] * 1000, dict.fromkeys(range(1000), 1)
        self.rows, self.words = [[1] for _ in range(1000)], [str(at) for at in range(1000)]

    def describe(self):
        return self.words, UNREAD

    @torch.no_grad()
    def forward(self, x):
        from snapshot_settings import LATE

        x = self.inner(x @ self.weight) * SCALE * TABLE["gain"][0] + SHIFT
        x = self.tool.apply(self.gain(helper(x, self))) * settings.GAIN * LATE * Limits.top * self.shared[0]
        return x * self.row[700] * self.ids[700] * self.rows[700][0]
"""


@pytest.fixture
def script(monkeypatch):
    settings = types.ModuleType("snapshot_settings")
    settings.GAIN = settings.LATE = settings.OTHER = 1
    monkeypatch.setitem(sys.modules, settings.__name__, settings)
    names = {"__name__": "a_script"}
    exec(SCRIPT, names)
    names["net"] = names["Net"]().eval()
    return names


@pytest.mark.parametrize(
    "change",
    [
        *(f"{name} = 2" for name in ("SCALE", "DEEP", "ACTIVE", "HELPED", "settings.GAIN", "settings.LATE")),
        *(f"{place} = 2" for place in ("TABLE['gain'][0]", "SHIFT.data[1]", "Limits.top", "Net.shared[0]")),
        *(f"net.{place} = 2" for place in ("row[700]", "ids[700]", "rows[700][0]", "for_the_helper[0]")),
        "helper = lambda x, module: -x",
        "helper.__defaults__[0][0] = 2",
        "Tool.apply = lambda self, x: -x",
        "net.set_gain(2)",
        "net.weight.data = net.weight.data.t()",
    ],
)
def test_a_change_to_what_forward_reads_is_seen(script, change):
    net, x = script["net"], torch.randn(3, 4)
    snapshot, before = Snapshot(net), net(x)
    assert snapshot.holds()
    exec(change, script)
    assert not torch.equal(net(x), before) and not snapshot.holds()


@pytest.mark.parametrize(
    "change", ["UNREAD = 2", "AT_BUILD = 2", "weight = 2", "settings.OTHER = 2", "net.words[700] = ''", "NEW = 2"]
)
def test_a_change_to_anything_else_is_none(script, change):
    snapshot = Snapshot(script["net"])
    exec(change, script)
    assert snapshot.holds()


def test_a_global_that_is_set_back_holds_again(script):
    snapshot = Snapshot(script["net"])
    script["TABLE"] = {"gain": [2]}
    assert not snapshot.holds()
    script["TABLE"] = {"gain": [1]}
    assert snapshot.holds()


def test_a_table_that_makes_what_it_hands_out_is_no_change(script):
    class Registry(collections.OrderedDict):
        def __getitem__(self, name):
            return super().__getitem__(name)()

    script["net"].for_the_helper = layers = Registry(relu=nn.ReLU)
    snapshot = Snapshot(script["net"])
    assert snapshot.holds()
    layers["relu"] = nn.Tanh
    assert not snapshot.holds()


def layer_on(memory, rows, folder):
    weight = torch.randn(rows, 512)
    if memory == "inference":
        with torch.inference_mode():
            return nn.Linear(512, rows)
    if memory == "safetensors":
        from safetensors.torch import load_file, save_file

        save_file({"weight": weight}, folder / "weights")
        weight = load_file(folder / "weights")["weight"]
    elif memory == "mapped":
        torch.save(weight, folder / "weights")
        weight = torch.load(folder / "weights", mmap=True)
    elif memory == "shared":
        weight.share_memory_()
    elif memory == "numpy":
        weight = torch.from_numpy(weight.numpy().copy())
    elif memory == "strided":
        weight = torch.randn(512, rows).t()
    layer = nn.Linear(512, rows)
    layer.weight = nn.Parameter(weight)
    return layer


def through_data(weight):
    with torch.inference_mode(weight.is_inference()):
        weight.data[1, 7] += 1


def through_numpy(weight):
    weight.detach().numpy()[1, 7] += 1


WATCHED = ["own", "strided", "inference", *(["safetensors", "mapped"] if sys.platform == "linux" else [])]
SMALL, MIDDLING, LARGE = 3, 64, 2048


@pytest.mark.parametrize("write", [through_data, through_numpy])
@pytest.mark.parametrize(
    ("memory", "rows"),
    [(memory, rows) for memory in WATCHED for rows in (SMALL, LARGE)] + [("shared", MIDDLING), ("numpy", MIDDLING)],
)
def test_a_write_to_one_value_is_seen_at_once_and_reading_is_not(memory, rows, write, tmp_path):
    layer = layer_on(memory, rows, tmp_path)
    address, values = layer.weight.data_ptr(), layer.weight.detach().clone()
    snapshot = Snapshot(layer)
    for read in (
        lambda: torch.no_grad()(layer)(torch.ones(512)),
        lambda: torch.save(layer.state_dict(), io.BytesIO()),
        lambda: layer.weight.detach().numpy().sum(),
        lambda: copy.deepcopy(layer),
    ):
        read()
        assert snapshot.holds()
    assert writes.address_of(layer.weight) == address and torch.equal(layer.weight, values)
    assert layer.weight.is_shared() == (memory == "shared")
    write(layer.weight)
    assert not snapshot.holds() and not snapshot.holds()
    assert layer.weight.data_ptr() == address and (layer.weight != values).sum() == 1


@pytest.mark.parametrize("memory", ["shared", "numpy", "own"])
@pytest.mark.parametrize(("rows", "calls"), [(MIDDLING, 1), (LARGE, 64)])
def test_a_write_through_an_earlier_array_is_found(memory, rows, calls, tmp_path):
    layer = layer_on(memory, rows, tmp_path)
    array, snapshot = layer.weight.detach().numpy(), Snapshot(layer)
    assert all(snapshot.holds() for _ in range(100))
    array[-1, 7] += 1
    assert not all(snapshot.holds() for _ in range(calls)) and not snapshot.holds()


def test_a_write_to_a_buffer_or_an_array_is_seen():
    class Tabled(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.grid = np.zeros((100, 100))[::-1, ::2], nn.Buffer(torch.zeros(100, 100))

        def forward(self):
            return self.table

    one, other = Tabled(), Tabled()
    snapshots = Snapshot(one), Snapshot(other)
    one.table[0, -1] = other.grid.data[0, 0] = 1
    assert not any(snapshot.holds() for snapshot in snapshots)
    other.grid.resize_(200, 100).fill_(1)


def test_a_later_snapshot_hides_no_write_from_an_earlier_one(tmp_path):
    layer = layer_on("own", LARGE, tmp_path)
    earlier = Snapshot(layer)
    through_data(layer.weight)
    later = Snapshot(layer)
    assert later.holds() and not earlier.holds()
    del earlier
    gc.collect()
    through_data(layer.weight)
    assert not later.holds()


@pytest.mark.parametrize("memory", WATCHED)
def test_weights_are_not_read_in_every_call(memory, tmp_path, monkeypatch):
    layer = layer_on(memory, LARGE, tmp_path)
    snapshot, sums, checksums = Snapshot(layer), [], writes._checksums
    monkeypatch.setattr(writes, "_checksums", lambda span: sums.append(span) or checksums(span))
    assert all(snapshot.holds() for _ in range(30)) and not sums
    assert all(layer.weight.data_ptr() and snapshot.holds() for _ in range(30)) and len(sums) <= 8


def test_no_mark_outlives_its_snapshot(tmp_path):
    layer = layer_on("own", LARGE, tmp_path).requires_grad_(False)
    assert Snapshot(layer).holds()
    gc.collect()
    layer.weight.resize_(2 * LARGE, 512).fill_(1)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells of writes to a mapped file")
def test_a_forked_child_sees_its_own_write(tmp_path):
    layer = layer_on("mapped", LARGE, tmp_path)
    snapshot = Snapshot(layer)
    if not (child := os.fork()):
        held = snapshot.holds()
        through_numpy(layer.weight)
        os._exit(0 if held and not snapshot.holds() else 1)
    assert os.waitpid(child, 0)[1] == 0 and snapshot.holds()
