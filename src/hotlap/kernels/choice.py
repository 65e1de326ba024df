"""Which GEMM configuration `linear` uses for a shape, if any beats cuBLAS."""

from pathlib import Path

from hotlap.errors import InputError
from hotlap.kernels.learned.model import LearnedModel
from hotlap.kernels.predictor import folder_candidates

SHIPPED_MODEL = Path(__file__).parent / "hopper"
CONFIG_KEYS = ("tile_m", "tile_n", "tile_k", "num_warps", "num_stages", "split_k")
ALIGNMENT = 16  # Triton compiles slower code for other sizes and addresses, and no timing covers it


class Chooser:
    def __init__(self, folder: Path = SHIPPED_MODEL) -> None:
        self._model = LearnedModel.load(folder)
        encoder = self._model.encoder
        if "lead" not in self._model.networks or {column.name for column in encoder.config} != set(CONFIG_KEYS):
            raise InputError(f"{folder} is no model for `linear`. Train one on a table from `hotlap kernels collect`.")
        self._configs = self._model.read_configs(folder_candidates(folder))
        self._settings = {column.name: column for column in encoder.problem}
        stated = self._settings.get("hw_num_cus")
        self.compute_units = stated.values if stated else [encoder.compute_units]

    def choose(self, m: int, n: int, k: int, dtype: str, compute_units: int) -> tuple[int, ...] | None:
        """The values of CONFIG_KEYS, or None to leave the shape to cuBLAS."""
        if n % ALIGNMENT or k % ALIGNMENT or not m * n * k:
            return None
        given: dict[str, object] = {"m": m, "n": n, "k": k, "hw_num_cus": compute_units}
        if "dtype" in self._settings and dtype in self._settings["dtype"].values:
            given["dtype"] = dtype  # else the other 16-bit type stands in: tensor cores run both alike
        problem = self._model.read_problem(given)
        if problem.doubts:
            return None
        best, lead = self._model.best_and_lead(problem, self._configs)
        return tuple(int(self._configs.values[key][best]) for key in CONFIG_KEYS) if lead > 1 else None
