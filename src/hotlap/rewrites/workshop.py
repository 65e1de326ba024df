"""Applying chains of rewrites, each link made once."""

import importlib
import itertools
from collections import defaultdict
from pathlib import Path
from typing import Any

from hotlap.files import json_digest, replacing_folder
from hotlap.model.dataflow import all_nodes, may_wrap_around, position_table_rows, read_facts
from hotlap.model.signature import Feed, Signature
from hotlap.rewrites import graphs
from hotlap.rewrites.branches import one_sided_branches
from hotlap.rewrites.job import Job, NotApplicable
from hotlap.rewrites.layers import READING, Unit, find_layers, measure_rows, units_of
from hotlap.rewrites.survey import Survey

Step = dict[str, Any]

_SLIGHT_SHARE = 0.01
_EXACT = {
    "denormals": "denormals zeroed",
    "attention": "attention simplified",
    "hoist": "unused rows dropped",
    "trim": "padding trimmed",
}


class Workshop:
    def __init__(self, folder: Path, source: str, signature: Signature, feeds: list[Feed], generated: bool) -> None:
        self.folder, self.source, self.signature, self.feeds = folder, source, signature, feeds
        self._generated = generated
        self._remarks: dict[str, dict[str, Any]] = {}

    def make(self, steps: list[Step]) -> str:
        """The rewritten model's path, relative to the folder."""
        if not steps:
            return self.source
        name = f"model-{json_digest(steps)[:12]}"
        if not (self.folder / name).is_dir():
            settings = dict(steps[-1])
            rewrite = importlib.import_module(f"hotlap.rewrites.{settings.pop('name')}")
            with replacing_folder(self.folder / name) as scratch:
                job = self.job(steps[:-1], scratch)
                rewrite.apply(job, **settings)
            self._remarks[name] = {**self.remarks(steps[:-1]), **job.remarks}
        is_ir = (self.folder / name / "model.xml").exists()
        return f"{name}/{'model.xml' if is_ir else graphs.MODEL_FILE}"

    def job(self, steps: list[Step], folder: Path) -> Job:
        """A job on the model as `steps` leave it."""
        store = self.folder / "findings" / json_digest(steps)[:12]
        return Job(self.folder / self.make(steps), folder, self.signature, self.feeds, store)

    def remarks(self, steps: list[Step]) -> dict[str, Any]:
        return self._remarks.get(f"model-{json_digest(steps)[:12]}", {})

    def survey(self) -> Survey:
        steps: list[Step] = [{"name": "clean"}]
        unseen = one_sided_branches(self.folder / self.make(steps), self.feeds)
        notes = [
            f"The samples take only one branch of the If '{name}', so the other is unchecked, and neither lower "
            "precision nor OpenVINO was tried. Add samples that take it."
            for name in unseen[:1]
        ]
        for name in _EXACT:
            # Made-up padding says nothing about the real calls, nor one branch about the other.
            if not (name == "trim" and (self._generated or unseen)) and self._applies(steps, name, notes):
                steps.append({"name": name})
        path = self.folder / self.make(steps)
        layers = find_layers(graphs.load(path), graphs.never_int8(path))
        rows = measure_rows(path, layers, self.feeds[0])
        work: dict[str, float] = defaultdict(float)
        for layer in layers:
            work[layer.kind] += layer.work(rows[layer.name])
        units = units_of(layers)
        proto = graphs.skeleton(path)
        if not layers and any(node.op_type in ("MatMul", "Gemm", "Conv") for node in all_nodes(proto.graph.node)):
            notes.append("Int8 was not tried: it needs float32 weights, outside If and Loop, that decide no shape.")
        softmax_outputs = {node.output[0] for node in proto.graph.node if node.op_type == "Softmax"}
        return Survey(
            exact_rewrites=steps,
            exact_label=", ".join(_EXACT[step["name"]] for step in steps[1:]) or "cleaned graph",
            work=dict(work),
            slight_units=_slight(units, rows, sum(work.values())),
            memory_bound=sum(layer.work(0) for layer in layers) > sum(work.values()) / 2,
            has_residual_convolutions=any(unit.feeds_a_sum for unit in units),
            has_attention=bool(softmax_outputs - {value.name for value in proto.graph.output}) and work["linear"] > 0,
            has_plain_attention={"name": "attention"} in steps and self._applies(steps, "attention_op", notes),
            has_protected_floats=read_facts(proto).has_protected_floats,
            has_unseen_branch=bool(unseen),
            may_wrap_around=may_wrap_around(proto.graph),
            trims_padding={"name": "trim"} in steps,
            positions=position_table_rows(proto.graph),
            notes=notes,
        )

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
