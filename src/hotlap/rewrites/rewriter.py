"""Applying chains of rewrites, each link made once."""

import importlib.util
import itertools
from collections import defaultdict
from pathlib import Path
from types import ModuleType
from typing import Any

import onnx_ir as ir

from hotlap.model.dataflow import LAYERS, TREE_ENSEMBLES, read_facts
from hotlap.model.signature import Feed, Signature
from hotlap.rewrites import checks, graphs
from hotlap.rewrites.branches import Unreached
from hotlap.rewrites.hazards import Hazards
from hotlap.rewrites.job import Job, NotApplicable
from hotlap.rewrites.layers import READING, Unit, find_layers, measure_rows, units_of
from hotlap.rewrites.operators import operator_forms
from hotlap.rewrites.survey import GraphSummary
from hotlap.system.files import json_digest, replacing_folder

Step = dict[str, Any]

_SLIGHT_SHARE = 0.01
_NESTED = ("linear", "gru")
_MATRICES = LAYERS - {"Einsum"} | TREE_ENSEMBLES
_EXACT = {
    "widen": "float16 widened",
    "denormals": "denormals zeroed",
    "attention": "attention simplified",
    "hoist": "unused rows dropped",
    "trim": "padding trimmed",
}


def rewrite_named(name: str) -> ModuleType:
    is_built_in = "." not in name and importlib.util.find_spec(f"hotlap.rewrites.{name}")
    return importlib.import_module(f"hotlap.rewrites.{name}" if is_built_in else name)


class Rewriter:
    def __init__(
        self, folder: Path, source: str, signature: Signature, feeds: list[Feed], generated: bool, split: int = 0
    ) -> None:
        """`split` tells apart the sets of `feeds` that share the folder."""
        self.folder, self.source, self.signature, self.feeds = folder, source, signature, feeds
        self._generated, self._split = generated, split
        self._remarks: dict[str, dict[str, Any]] = {}

    def make(self, steps: list[Step]) -> str:
        """The rewritten model's path, relative to the folder."""
        if not steps:
            return self.source
        name = f"model-{json_digest(steps)[:12]}"
        if not (self.folder / name).is_dir():
            settings = dict(steps[-1])
            rewrite = rewrite_named(settings.pop("name"))
            with replacing_folder(self.folder / name) as scratch:
                job = self.job(steps[:-1], scratch)
                rewrite.apply(job, **settings)
            self._remarks[name] = {**self.remarks(steps[:-1]), **job.remarks}
        others = (file for file in ("model.xml", "model.json") if (self.folder / name / file).exists())
        return f"{name}/{next(others, graphs.MODEL_FILE)}"

    def job(self, steps: list[Step], folder: Path) -> Job:
        """A job on the model as `steps` leave it."""
        store = self.folder / "findings" / json_digest([steps, self._split])[:12]
        return Job(self.folder / self.make(steps), folder, self.signature, self.feeds, store)

    def remarks(self, steps: list[Step]) -> dict[str, Any]:
        return self._remarks.get(f"model-{json_digest(steps)[:12]}", {})

    def exact_steps(self, notes: list[str]) -> list[Step]:
        """The rewrites that lose no precision and apply. One that fails adds to `notes`."""
        steps: list[Step] = [{"name": "widen"}] if self._applies([], "widen", notes) else []
        steps.append({"name": "clean"})
        has_ifs = any(node.op_type == "If" for node in graphs.skeleton(self.folder / self.make(steps)).graph.node)
        for name in ("denormals", "attention", "hoist", "trim"):
            # Made-up padding says nothing about the real calls, nor one branch about another.
            is_blind = name == "trim" and (self._generated or (has_ifs and self._read(steps)[2]))
            if not is_blind and self._applies(steps, name, notes):
                steps.append({"name": name})
        return steps

    def survey(self) -> GraphSummary:
        steps = self.exact_steps(notes := list[str]())
        path = self.folder / self.make(steps)
        model, hazards, unreached = self._read(steps)
        notes += [
            f"No sample takes one branch of the If '{name}', so calls that do run as the source does."
            for name in list(unreached.branches.values())[:1]
        ]
        protected = graphs.never_int8(path)
        layers = find_layers(model, protected)
        rows = measure_rows(path, layers, self.feeds[0])
        work: dict[str, float] = defaultdict(float)
        for layer in layers:
            work[layer.kind] += layer.work(rows[layer.name])
        units = units_of(layers)
        slight = _slight(units, rows, sum(work.values()))
        memory_bound = sum(layer.work(0) for layer in layers) > sum(work.values()) / 2
        for branch in graphs.with_branches(model.graph)[1:]:
            work["nested"] += sum(x.work(1) for x in find_layers(model, protected, branch) if x.kind in _NESTED)
        if not any(work.values()) and any(node.op_type in LAYERS for node in model.graph.all_nodes()):
            notes.append("Int8 was not tried: it needs float weights, outside any loop, that decide no shape.")
        facts = read_facts(graphs.skeleton(path))
        return GraphSummary(
            exact_rewrites=steps,
            exact_label=", ".join(_EXACT[s["name"]] for s in steps if s["name"] in _EXACT) or "cleaned graph",
            work=dict(work),
            slight_units=slight,
            memory_bound=memory_bound,
            has_residual_convolutions=any(unit.feeds_a_sum for unit in units),
            has_plain_attention={"name": "attention"} in steps and self._applies(steps, "attention_op", notes),
            has_protected_floats=facts.has_protected_floats,
            needs_checks=bool(hazards.found or unreached),
            has_unreached_parts=bool(unreached),
            has_matrix_work=any(node.op_type in _MATRICES for node in model.graph),
            operators=frozenset(operator_forms(model, hazards)),
            trims_padding={"name": "trim"} in steps,
            table_sizes=facts.table_sizes,
            notes=notes,
        )

    def _read(self, steps: list[Step]) -> tuple[ir.Model, Hazards, Unreached]:
        return checks.read(self.folder / self.make(steps), self.feeds)

    def _applies(self, steps: list[Step], name: str, notes: list[str]) -> bool:
        try:
            self.make([*steps, {"name": name}])
        except NotApplicable:
            return False
        except OSError:
            raise
        except Exception as error:
            notes.append(f"The rewrite '{name}' failed and was left out: {str(error)[:200]}")
            return False
        return True


def _slight(units: list[Unit], rows: dict[str, float], total: float) -> list[str]:
    few_rows = [unit for unit in units if unit.kind == "linear" and rows[unit.name] < READING]
    shares = sorted((sum(x.work(rows[x.name]) for x in unit.layers) / total, unit.name) for unit in few_rows)
    so_far = itertools.accumulate(share for share, _ in shares)
    return [name for (_, name), share in zip(shares, so_far, strict=True) if share < _SLIGHT_SHARE]
