"""The search's decisions, replayed on a fake clock. Answers are real, and every time comes from the test's script."""

import importlib
import itertools

import numpy as np
import onnx
import pytest
import toy
from manual.pages import install_example_backend

from hotlap.backends.onnxruntime import BASELINE
from hotlap.backends.recipe import Recipe
from hotlap.executors.candidate import Candidate
from hotlap.executors.executor import InProcessExecutor
from hotlap.model.onnx_file import read_onnx
from hotlap.model.samples import read_samples
from hotlap.plans.plan import Plan, read_plan
from hotlap.search.run import search
from hotlap.search.trial import Trial
from hotlap.sources.request import Progress, Request
from hotlap.sources.staged import StagedOnnx
from hotlap.system.worker import WorkerError

SECONDS_TO_OPEN = 1.0
MEGABYTE = 1 << 20


class Replay(InProcessExecutor):
    """`script` has each recipe's milliseconds: a number, an error, or one of them for each process in turn."""

    def __init__(self, script, megabytes):
        self.clock, self.opened, self._megabytes = 0.0, [], megabytes
        lists = {name: value if isinstance(value, list) else [value] for name, value in script.items()}
        self._script = {name: itertools.chain(each, itertools.repeat(each[-1])) for name, each in lists.items()}

    def now(self):
        return self.clock

    def start(self, factory, *arguments, timeout=None, for_the_source=False):
        self.clock += SECONDS_TO_OPEN
        worker = super().start(factory, *arguments)
        if isinstance(candidate := worker._hosted, Candidate) and factory.__name__ != "open_reference":
            plan = read_plan(arguments[0]) if factory.__name__ == "open_saved" else arguments[0]
            self._play(candidate, plan.routes[0].recipe.name if isinstance(plan, Plan) else BASELINE.name)
        return worker

    def _play(self, candidate, name):
        self.opened.append(name)
        if isinstance(milliseconds := next(self._script[name]), BaseException):
            raise milliseconds

        def turn(indices, seconds, callers):
            self.clock += seconds
            return milliseconds / 1e3

        candidate.turn, candidate.hold, candidate.rest = turn, lambda feeds: None, lambda: None
        candidate.facts = lambda: (self._megabytes.get(name, 100) * MEGABYTE, {})


class Scripted(StagedOnnx):
    """It proposes the script's recipes, the first as the most promising. "a, b" is a variation of "a"."""

    def __init__(self, path, script, megabytes):
        super().__init__(read_onnx(path))
        self.executor, self._names = Replay({BASELINE.name: 10, **script}, megabytes), list(script)

    def propose(self, scene):
        names = [name for name in self._names if ", " not in name and name != BASELINE.name]
        return [
            Recipe(name, BASELINE.backend, options={name: True}, lossy=name.startswith("lossy"), promise=99 - at)
            for at, name in enumerate(names)
        ]

    def vary(self, recipe, scene):
        changes = [name.rpartition(", ") for name in self._names]
        return [recipe.varied(label, {label: True}) for start, _, label in changes if start == recipe.name]


@pytest.fixture
def replay(tmp_path):
    path = toy.mlp(tmp_path / "m.onnx")

    def replay(script, megabytes=(), **request):
        source = Scripted(path, script, dict(megabytes))
        samples = read_samples(toy.calls({"x": toy.normal(24, 32)}), source.signature)
        tuned = search(source, samples, Request(**{"tolerance": 0.05, **request}), Progress(), started=0.0)
        report = tuned.plan.report
        return report | {
            "cached": tuned.cached,
            "won": report["winner"]["recipe"],
            "rows": {trial["recipe"]: trial for trial in report["trials"]},
            "opened": source.executor.opened,
            "clock": source.executor.clock,
        }

    return replay


def test_the_fastest_wins_with_its_ratio(replay):
    report = replay({"a": 8, "b": 4, "c": 20})
    assert (report["won"], report["speedup"], report["complete"]) == ("b", pytest.approx(2.5), True)
    assert list(dict.fromkeys(report["opened"])) == [BASELINE.name, "a", "b", "c"]


def test_a_short_budget_goes_to_a_trial_where_the_baseline_may_not_win(replay, monkeypatch):
    monkeypatch.setattr("hotlap.search.state.SearchState.may_win", lambda _, recipe: recipe.name != BASELINE.name)
    assert replay({"a": 20, "b": 4}, budget=8)["won"] == "a"


def test_int8_is_left_out_where_int16_shows_it_to_be_too_wrong(replay, monkeypatch):
    monkeypatch.setattr(
        Trial, "needed_tolerance", property(lambda trial: 1e-3 * trial.recipe.lossy + bool(trial.fault))
    )
    script = {"lossy int16": 4, "lossy int8": 2}
    assert replay(script, tolerance=0.01)["rows"]["lossy int8"]["status"] == "skipped"
    monkeypatch.setattr(Trial, "explain_unlike", lambda trial: "the error that this test gave it")
    assert replay(script, tolerance=1e-4)["rows"]["lossy int8"]["status"] == "skipped"  # int16 fails too
    assert replay(script, tolerance=0.05)["won"] == "lossy int8"


def test_the_baseline_wins_a_tie(replay):
    report = replay({"a": 9.9})
    assert report["baseline_won"] and report["speedup"] == 1


def test_the_speedup_is_the_confirmations_and_not_the_lucky_trials(replay):
    report = replay({"a": [2, 5]})
    assert (report["won"], report["speedup"]) == ("a", pytest.approx(2))


def test_a_lucky_trial_does_not_keep_a_faster_recipe_from_winning(replay):
    assert replay({"lucky": [0.2, 6], "steady": 2})["won"] == "steady"


def test_a_gain_that_does_not_come_again_is_no_gain(replay):
    report = replay({"a": [2, 10]})
    assert report["baseline_won"] and "no better than the baseline" in report["rows"]["a"]["reason"]


def test_close_finalists_race_again(replay):
    assert replay({"a": [5, 6], "b": [5.2, 5]})["won"] == "b"


def test_full_precision_wins_a_tie_with_a_lower_one(replay):
    assert replay({"lossy": 5, "exact": 5})["won"] == "exact"


def test_a_change_that_wins_is_varied_again_and_one_that_loses_is_not(replay):
    report = replay({"a": 8, "a, worse": 9, "a, worse, more": 1, "a, better": 6, "a, better, more": 4})
    assert report["won"] == "a, better, more" and "a, worse, more" not in report["rows"]


@pytest.mark.parametrize("budget", [30, 45, 60])
def test_the_budget_is_kept_and_still_buys_the_most_promising_recipe(replay, budget):
    report = replay({"first": 5, **{f"later {n}": 9 for n in range(40)}}, budget=budget)
    assert report["won"] == "first" and not report["complete"] and 0.5 * budget < report["clock"] < 1.15 * budget
    assert report["rows"]["later 39"]["reason"] == "the budget ran out"


def test_a_search_that_was_cut_short_resumes_and_then_is_cached(replay):
    script = {**{f"slow {n}": 9 for n in range(20)}, "last": 5}
    first, second = replay(script, budget=30), replay(script, budget=300)
    assert first["won"] != "last" and second["won"] == "last" and second["complete"] and not second["cached"]
    assert "slow 0" not in second["opened"]
    assert replay(script)["opened"] == []


def test_a_crash_costs_one_trial_which_the_next_search_tries_again(replay):
    first = replay({"a": WorkerError("its process died"), "b": 8})
    assert (first["won"], first["rows"]["a"]["status"]) == ("b", "failed")
    assert replay({"a": 4, "b": 8})["won"] == "a"


def test_a_winner_that_crashes_in_its_confirmation_gives_way_to_the_next(replay):
    report = replay({"a": [2, WorkerError("its process died")], "b": 5})
    assert report["won"] == "b" and "in the confirmation" in report["rows"]["a"]["reason"]


def test_an_interrupt_confirms_the_best_so_far(replay):
    report = replay({"a": 5, "b": KeyboardInterrupt(), "c": 1})
    assert (report["won"], report["complete"], report["rows"]["c"]["reason"]) == ("a", False, "interrupted")


def test_the_memory_goal_takes_the_smallest_that_is_no_slower(replay):
    report = replay({"fast": 2, "small": 10, "tiny and slow": 12}, {"small": 60, "tiny and slow": 20}, goal="memory")
    assert (report["won"], report["winner"]["memory_bytes"]) == ("small", 60 * MEGABYTE)


def test_the_manuals_backend_gets_its_own_precision_mixed_by_layer(tmp_path, monkeypatch):
    """The first layer's two halves nearly cancel, which magnifies its rounding."""
    backend = importlib.import_module(install_example_backend(tmp_path / "site", monkeypatch))
    text = """(float[n, 32] x) => (float[n, 64] y) {
        both = MatMul(x, w0) p, q = Split<axis=1>(both) d = Sub(p, q) y = MatMul(d, w1) }"""
    half = 500 * toy.normal(32, 16)
    path = toy.write(
        tmp_path / "m.onnx", text, w0=np.hstack([half + toy.normal(32, 16, seed=1), half]), w1=toy.normal(16, 64)
    )
    source = Scripted(path, {backend.FP16.name: 2, f"{backend.FP16.name}, 1 in fp32": 4}, {})
    source.propose = lambda scene: [backend.FP16]
    source.vary = lambda recipe, scene: []
    samples = read_samples(toy.calls({"x": toy.normal(24, 32)}), source.signature)
    report = search(source, samples, Request(0.02), Progress(), started=0.0).plan.report
    statuses = {trial["recipe"]: trial["status"] for trial in report["trials"]}
    assert statuses[backend.FP16.name] == "inaccurate"
    assert report["winner"]["recipe"] == f"{backend.FP16.name}, 1 in fp32" and 1e-5 < report["error"] < 1e-3


def test_a_kept_plan_leaves_the_sources_weights_readable_for_the_next_search(tmp_path):
    """ONNX's readers refuse weights that have a second hard link."""
    path, clean = toy.mlp(tmp_path / "m.onnx", 256), {"name": "clean"}
    onnx.save(onnx.load(path), path, save_as_external_data=True)
    int8 = {"name": "int8_dynamic", "narrow": True, "blocks": False}
    recipes = [Recipe("a", BASELINE.backend, rewrites=[clean]), Recipe("b", BASELINE.backend, rewrites=[clean, int8])]
    for tolerance, count in ((0.2, 1), (0.1, 2)):
        source = Scripted(path, {"a": 5, "b": 2}, {})
        source.propose = lambda scene, count=count: recipes[:count]
        samples = read_samples(toy.calls({"x": toy.normal(24, 32)}), source.signature)
        report = search(source, samples, Request(tolerance), Progress(), started=0.0).plan.report
        assert report["winner"]["recipe"] == recipes[count - 1].name
