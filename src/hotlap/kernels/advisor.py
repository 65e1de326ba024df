"""What `autotune` knows about one kernel on one device, and so which configurations are worth timing."""

import json
import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hotlap.errors import InputError, brief
from hotlap.kernels.learned.fit import fit_model
from hotlap.kernels.learned.model import LearnedModel
from hotlap.kernels.model import Model, read_object
from hotlap.kernels.predictor import speeds
from hotlap.kernels.records import Record, append_record, read_records
from hotlap.kernels.tables.timings import gather
from hotlap.kernels.values import Columns, by_column_name, dtype_name
from hotlap.model.tables.cells import category
from hotlap.system.files import replacing_folder

log = logging.getLogger("hotlap")

_TRUSTED_AFTER_KEYS = 3  # a configuration that was added later is timed on this many keys, whatever is predicted
_REACH = 4.0  # a size this many times beyond the fully timed ones is new ground


@dataclass(frozen=True)
class Advice:
    """Positions in the list of candidates."""

    known: dict[int, float]  # milliseconds already on record for this key; infinity for a failure
    to_time: list[int]
    reserve: list[int]  # the others, most promising first


class Advisor:
    def __init__(self, folder: Path, top: int, explore: int, given_model: Model | None) -> None:
        self._folder, self._top, self._explore, self._given = folder, top, explore, given_model
        self.records_file = folder / "timings.jsonl"
        self._records: list[Record] = []
        self._timings: dict[str, dict[str, float]] = {}  # by problem, then by configuration
        self._last_tuned: dict[str, int] = {}  # by problem, as a position among the records
        self._first_timed: dict[str, int] = {}  # by configuration, likewise
        self._keys_timed: Counter[str] = Counter()
        self._complete: dict[str, dict[str, Any]] = {}
        self._rows = 0
        self._model: LearnedModel | None = None
        self._model_rows = 0
        try:
            for record in read_records(self.records_file.read_bytes()):
                self._remember(record)
            self._model_rows = int(read_object(folder / "model" / "model.json")["report"]["rows"])
            self._model = LearnedModel.load(folder / "model")
        except (OSError, InputError, KeyError, TypeError):  # not there yet, or damaged: trained again when needed
            self._model_rows = 0

    def advise(self, problem: dict[str, Any], configs: list[dict[str, Any]]) -> Advice:
        key, ids = _identity(problem), [_identity(config) for config in configs]
        recorded = self._timings.get(key, {})
        known = {at: recorded[name] for at, name in enumerate(ids) if name in recorded}
        untimed = [at for at in range(len(configs)) if at not in known]
        if known and min(known.values()) < np.inf:
            # The winner stays the same from run to run, unless a configuration has been added since.
            added = [at for at in untimed if self._first_timed.get(ids[at], np.inf) > self._last_tuned[key]]
            return Advice(known, added if self._top and not self._given else [], [])
        order = self._order(problem, configs) if len(untimed) > self._top else None
        if order is None:
            return Advice(known, untimed, [])
        order = [at for at in order if at not in known]
        to_time = order[: self._top]
        if self._top and not self._given:
            to_time += [at for at in order[self._top :] if self._keys_timed[ids[at]] < _TRUSTED_AFTER_KEYS]
        return Advice(known, to_time, [at for at in order if at not in to_time])

    def add(self, record: Record) -> None:
        self._remember(record)
        try:
            append_record(self.records_file, record)
        except OSError as error:
            log.warning("Kernel timings are not being kept: %s", brief(error))
        # Training follows a full sweep, which takes far longer, and otherwise waits until the timings have doubled.
        if self._given or len(self._complete) < self._explore:
            return
        if (record.complete and len(record.timings) > self._top) or 0 < 2 * self._model_rows < self._rows:
            self._train()

    def _remember(self, record: Record) -> None:
        key, position = _identity(record.problem), len(self._records)
        self._records.append(record)
        self._last_tuned[key] = position
        self._rows += len(record.timings)
        if record.complete:
            self._complete[key] = record.problem
        for config, milliseconds in record.timings:
            name, timings = _identity(config), self._timings.setdefault(key, {})
            self._keys_timed[name] += name not in timings
            self._first_timed.setdefault(name, position)
            timings[name] = np.inf if milliseconds is None else milliseconds

    def _order(self, problem: dict[str, Any], configs: list[dict[str, Any]]) -> list[int] | None:
        """Best first, or None if no model can be trusted with this problem."""
        if self._given:
            return _ranked(self._given, problem, configs)
        if len(self._complete) < self._explore or not self._is_near(problem):
            return None
        if self._model is None:
            self._train()
        try:
            return _ranked(self._model, problem, configs) if self._model else None
        except InputError:  # the configurations have changed in kind since it was trained
            return None

    def _is_near(self, problem: dict[str, Any]) -> bool:
        def words(of: dict[str, Any]) -> dict[str, Any]:
            return {name: value if isinstance(value, str | bool) else None for name, value in of.items()}

        alike = [other for other in self._complete.values() if words(other) == words(problem)]
        if len(alike) < min(_TRUSTED_AFTER_KEYS, self._explore):
            return False
        sizes = [name for name, word in words(problem).items() if word is None and problem[name] > 0]
        return self._top == 0 or all(
            min(other[name] for other in alike) / _REACH
            <= problem[name]
            <= max(other[name] for other in alike) * _REACH
            for name in sizes
        )

    def _train(self) -> None:
        rows = [(record.problem, config, ms) for record in self._records for config, ms in record.timings]
        problem, config = _columns(row[0] for row in rows), _columns(row[1] for row in rows)
        latency = np.array([row[2] for row in rows], np.float64)
        self._model_rows = self._rows
        try:
            self._model = fit_model(gather(problem, config, {"latency": latency}), members=1)
            with replacing_folder(self._folder / "model") as scratch:
                self._model.save(scratch, {"rows": self._rows})
        except (OSError, InputError) as error:
            log.warning("The kernel model was not updated on disk: %s", brief(error))


def _ranked(model: Model, problem: dict[str, Any], configs: list[dict[str, Any]]) -> list[int]:
    speed = speeds(model, model.read_problem(problem), model.read_configs(configs))
    return np.argsort(-speed, kind="stable").tolist()


def _identity(values: dict[str, Any]) -> str:
    return json.dumps(values, sort_keys=True)


def _columns(dicts: Iterable[dict[str, Any]]) -> Columns:
    rows = [by_column_name(row) for row in dicts]
    columns = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        cells = [row.get(name) for row in rows]
        if all(isinstance(cell, int | float) for cell in cells):
            columns[name] = np.array(cells, np.float64)
        else:
            columns[name] = np.array(list(map(dtype_name if name == "dtype" else category, cells)))
    return columns
