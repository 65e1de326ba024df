"""What the tests of real providers do in their child process."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from hardware import graphs

import hotlap
from hotlap.backends.interface import Target
from hotlap.backends.providers import backend
from hotlap.backends.providers.selection import pairings_for
from hotlap.backends.request import DeviceRequest
from hotlap.model.onnx_file import read_onnx
from hotlap.plans.export.folder import export_plan


def error(loaded, path, feed):
    pairs = zip(loaded.run(None, feed), graphs.reference(path, feed), strict=True)
    return max(float(np.linalg.norm(got - want) / np.linalg.norm(want)) for got, want in pairs)


def load(path, feed, settings):
    """The report, with the error on `feed` as measured here."""
    loaded = hotlap.load(path, feed, **settings)
    return {**loaded.report, "measured": error(loaded, path, feed)}


def module(path, settings):
    """The report, each call's error, and how many calls each route answered."""
    import torch

    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 8)).eval()
    loaded = hotlap.load(layers, [torch.randn(2, 16)], **settings)
    with torch.no_grad():
        errors = [
            float((loaded(x) - layers(x)).norm() / layers(x).norm()) for x in map(torch.randn, [(2, 16), (3, 16)])
        ]
    return loaded.report, errors, list(loaded.calls.values())


def outcome(run, feed):
    try:
        return run(["y"], feed, None)[0]
    except Exception as refusal:
        return str(refusal)


def calls(path, feeds, settings):
    """Each call's output or error, and how many the device answered."""
    loaded = hotlap.load(path, **settings)
    return [outcome(loaded.run, feed) for feed in feeds], next(iter(loaded.calls.values()))


def lookups(path, feeds, settings):
    """Each call's output or error: through hotlap, and then from the exported files on the same provider."""
    loaded, folder = hotlap.load(path, **settings), path.parent / "app"
    export_plan(loaded.save(path.with_suffix(".lap")), folder)
    file = folder / json.loads((folder / "settings.json").read_text())["model"]
    target = Target(file, read_onnx(path).signature, None, DeviceRequest(**settings, compile_cache=False))
    choice = target.request.choice
    bare = backend.open_on(pairings_for(choice)[0], target, choice, None)
    return [[outcome(run, feed) for feed in feeds] for run in (loaded.run, bare.run)]


def replay(path, settings):
    """Many callers and more shapes than there are recordings. Every answer is compared only after the last call."""
    loaded = hotlap.load(path, **settings)
    feeds = [graphs.feed(rows=1 + call % 11, seed=call) for call in range(44)]
    feeds += [{"x": np.asfortranarray(feed["x"])} for feed in feeds[:11]]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda feed: loaded.run(None, feed)[0], feeds))
    return [(got, graphs.reference(path, feed)[0]) for got, feed in zip(answers, feeds, strict=True)]
