"""Predicting and ranking kernel configurations from a model folder."""

import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from hotlap.errors import InputError
from hotlap.kernels.candidates import Candidates, Config
from hotlap.kernels.ck.model import SPEC_FILE, CkModel
from hotlap.kernels.ck.names import is_built_for, is_kernel_name
from hotlap.kernels.learned.model import MODEL_FILE, LearnedModel
from hotlap.kernels.model import CANDIDATES_FILE, Configs, FeatureEngine, Model, Problem, damaged, read_object
from hotlap.kernels.values import ExtrapolationWarning, dtype_name
from hotlap.system.settings import StrPath

Ranking = list[tuple[str, float]]

_RESULT_KEYS = {"tflops": "tflops", "latency": "latency_ms", "bandwidth": "bandwidth_gb_s"}
_REMEMBERED_LISTS = 4
_REMEMBERED_ROWS = 250_000  # of rankings, for each list: about 25 MB


@dataclass
class _Known:
    """A list of candidates that was read before, and its rankings so far."""

    candidates: Candidates
    as_given: list[Any] | None
    configs: Configs
    rankings: dict[Any, tuple[Ranking, str]] = field(default_factory=dict)


class Predictor:
    """Predicts kernel speed from a folder written by `hotlap kernels train` or by Composable Kernel.

    A problem is a dict such as {"m": 128, "n": 4096, "k": 4096}. A configuration is a dict, or a CK kernel name.
    One predictor can be shared between threads.
    """

    def __init__(self, model_dir: StrPath, feature_engine: FeatureEngine | None = None) -> None:
        self._folder = Path(model_dir).expanduser()
        self._model = open_model(self._folder, feature_engine)
        self._own: Candidates | None = None
        self._known: tuple[_Known, ...] = ()

    @property
    def candidates(self) -> Candidates:
        """The configurations that the model was trained on."""
        if self._own is None:
            self._own = folder_candidates(self._folder)
        return self._own

    def predict_tflops(self, problem: Mapping[str, Any], kernel_config: Config) -> float:
        return self._predict(problem, kernel_config, "tflops")["tflops"]

    def predict_latency(self, problem: Mapping[str, Any], kernel_config: Config) -> float:
        """In milliseconds, or if it was trained on times with no unit, in theirs."""
        return self._predict(problem, kernel_config, "latency").popitem()[1]

    def predict_bandwidth(self, problem: Mapping[str, Any], kernel_config: Config) -> float:
        """In GB/s."""
        return self._predict(problem, kernel_config, "bandwidth")["bandwidth_gb_s"]

    def predict_all(self, problem: Mapping[str, Any], kernel_config: Config) -> dict[str, float]:
        """Those of `tflops`, `latency_ms` and `bandwidth_gb_s` that the model can predict; with no unit, `latency`."""
        return self._predict(problem, kernel_config, None)

    def rank_kernels(
        self, problem: Mapping[str, Any], configs: Iterable[Config] | None = None, *, runnable_only: bool = False
    ) -> Ranking:
        """(kernel_name, TFLOPS) pairs, best first, with ties in the order given.

        `configs` defaults to the model's own. `runnable_only` leaves out kernels that are known not to run.
        A model that knows no operation count gives calls per millisecond in place of TFLOPS.
        """
        return self._ranking(problem, configs, runnable_only).copy()

    def select_best(
        self, problem: Mapping[str, Any], configs: Iterable[Config] | None = None, *, runnable_only: bool = False
    ) -> str:
        """The name that `rank_kernels` puts first."""
        if ranking := self._ranking(problem, configs, runnable_only):
            return ranking[0][0]
        raise InputError(
            "No candidate can run this problem." if runnable_only else "There are no candidates to pick from."
        )

    def _predict(self, problem: Mapping[str, Any], config: Config, target: str | None) -> dict[str, float]:
        read, configs = self._read_problem(problem), self._model.read_configs(Candidates([config]))
        available = self._model.targets(read)
        if target and target not in available:
            raise InputError(f"The model in {self._folder} predicts {' and '.join(available)} here, but not {target}.")
        if doubt := _doubt(read, configs):
            warnings.warn(doubt, ExtrapolationWarning, stacklevel=3)
        keys = _RESULT_KEYS if self._model.has_unit else {"latency": "latency"}
        return {
            keys[name]: max(0.0, float(self._model.predict(name, read, configs)[0]))
            for name in ([target] if target else available)
        }

    def _ranking(self, problem: Mapping[str, Any], configs: Iterable[Config] | None, runnable_only: bool) -> Ranking:
        known = self._recall(self.candidates if configs is None else configs)
        if known is None:
            self._read_problem(problem)
            return []
        try:
            key: Any = (runnable_only, configs is None, *problem.items())
            found = known.rankings.get(key)
        except (TypeError, AttributeError):  # a value that cannot be hashed, or no dict at all
            key = found = None
        if found is None:
            found = self._rank(problem, known, runnable_only, configs is None)
            if len(known.rankings) * len(known.candidates) > _REMEMBERED_ROWS:
                known.rankings.clear()
            if key is not None:
                known.rankings[key] = found
        if found[1]:
            warnings.warn(found[1], ExtrapolationWarning, stacklevel=3)
        return found[0]

    def _rank(self, problem: Mapping[str, Any], known: _Known, runnable_only: bool, own: bool) -> tuple[Ranking, str]:
        read, names = self._read_problem(problem), known.candidates.names
        speed = speeds(self._model, read, known.configs)
        order = np.argsort(-speed, kind="stable")  # before clamping, which would make ties
        dtype, layout = read.values.get("dtype"), read.values.get("layout")
        if runnable_only or (own and layout):
            built = np.array([is_built_for(name, dtype, layout) for name in names])
            if runnable_only:
                order = order[(built & self._model.runnable(read, known.configs))[order]]
            elif built.any():
                order = order[built[order]]
        ranking = list(zip([names[at] for at in order.tolist()], np.maximum(speed[order], 0).tolist(), strict=True))
        return ranking, _doubt(read, known.configs)

    def _read_problem(self, problem: Mapping[str, Any]) -> Problem:
        if not hasattr(problem, "items"):
            raise InputError(f"A problem is a dict such as {{'m': 128, 'n': 4096, 'k': 4096}}, not {problem!r}.")
        return self._model.read_problem(problem)

    def _recall(self, configs: Iterable[Config]) -> _Known | None:
        for known in self._known:
            try:
                # A plain list is compared by value: the caller may have changed it, or a dict in it.
                if configs is known.candidates or (type(configs) is list and configs == known.as_given):
                    return known
            except ValueError:  # it holds arrays, which have no one truth value
                break
        candidates = configs if isinstance(configs, Candidates) else Candidates(configs)
        if not candidates:
            return None
        as_given = [c if isinstance(c, str) else dict(c) for c in configs] if type(configs) is list else None
        known = _Known(candidates, as_given, self._model.read_configs(candidates))
        self._known = (known, *self._known[: _REMEMBERED_LISTS - 1])
        return known


def speeds(model: Model, problem: Problem, configs: Configs) -> np.ndarray:
    """What configurations are ranked by: TFLOPS, or else calls per millisecond."""
    if "tflops" in model.targets(problem):
        return model.predict("tflops", problem, configs)
    return 1 / model.predict("latency", problem, configs)


def open_model(folder: Path, feature_engine: FeatureEngine | None = None) -> Model:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give a model folder, such as `hotlap kernels train` writes.")
    if (folder / MODEL_FILE).exists():
        return LearnedModel.load(folder, feature_engine)
    if is_model_folder(folder):
        return CkModel(folder, feature_engine)
    raise InputError(f"{folder} is not a model folder: it has neither {MODEL_FILE} nor {SPEC_FILE}.")


def is_model_folder(folder: Path) -> bool:
    return (folder / MODEL_FILE).exists() or (folder / SPEC_FILE).exists() or any(folder.glob("model_*.lgbm*"))


def folder_candidates(folder: Path) -> Candidates:
    path = folder / CANDIDATES_FILE
    if path.exists():
        document = read_object(path)
        if document.get("version") != 1 or not isinstance(document.get("candidates"), list):
            raise damaged(path, "it is not a version 1 list of candidates")
        return Candidates(document["candidates"])
    if (rows := folder / "oof_predictions.parquet").exists():  # CK's own training leaves its rows here
        from hotlap.kernels.tables.candidates import read_candidates

        return read_candidates(rows)
    if beside := _beside_ck_models(folder):
        return beside
    raise InputError(
        f"{folder} lists no candidates, and {_ck_data(folder)} has no .parquet file with kernels for it. "
        "Give kernel names, or a table with --candidates."
    )


def _ck_data(folder: Path) -> Path:
    """CK keeps models/NAME beside data/. A link to a model is not followed, as CK does not."""
    return Path(os.path.abspath(folder)).parent.parent / "data"  # noqa: PTH100


def _beside_ck_models(folder: Path) -> Candidates | None:
    """The kernels in CK's tables that have the model's operation and dtype. One folder holds those of every model."""
    if not (folder / SPEC_FILE).exists():
        return None
    from hotlap.kernels.tables.candidates import read_candidates

    spec, found = read_object(folder / SPEC_FILE), dict[str, Config]()
    dtype, is_batched = spec.get("dtype") and dtype_name(spec["dtype"]), spec.get("op_type") == "batched_gemm"
    for table in sorted(_ck_data(folder).glob("[!.]*.parquet")):
        for config in read_candidates(table):
            name = config["kernel_name"].partition(" ")[0]  # values follow a name that a table gives to two
            if is_kernel_name(name) and name.startswith("batched") == is_batched and is_built_for(name, dtype, None):
                found.setdefault(name, {**config, "kernel_name": name})
    return Candidates(found.values())


def _doubt(problem: Problem, configs: Configs) -> str:
    doubts = problem.doubts + configs.doubts
    return f"The prediction may be poor: {'; '.join(doubts)}." if doubts else ""
