"""`autotune`: triton.autotune that remembers its timings and learns which configurations to skip."""

import hashlib
import inspect
import math
import operator
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from hotlap.errors import DeviceError, InputError, brief
from hotlap.kernels.advisor import Advisor
from hotlap.kernels.consensus import dissenters, kept_arguments
from hotlap.kernels.predictor import open_model
from hotlap.kernels.records import Record
from hotlap.kernels.values import LARGEST_SIZE, TRITON_HINT, dtype_name
from hotlap.model.tables.cells import column_name
from hotlap.system.settings import StrPath, cache_root

try:
    import triton
    from triton.compiler.errors import CompileTimeAssertionFailure
    from triton.runtime.errors import OutOfResources, PTXASError
except ImportError as error:
    raise DeviceError(f"autotune needs Triton, which could not be imported ({brief(error)}). {TRITON_HINT}") from error

_CANNOT_LAUNCH = (OutOfResources, CompileTimeAssertionFailure, PTXASError)
_COMPARED = 3
_DTYPE = operator.attrgetter("dtype")
_UNSEEN: Any = (None, None, None)


def autotune(
    configs: Sequence[Any],
    key: Sequence[str],
    *triton_args: Any,
    top: int = 5,
    explore: int = 16,
    model_dir: StrPath | None = None,
    cache_dir: StrPath | None = None,
    **triton_options: Any,
) -> Callable[[Any], Any]:
    """Use in place of `triton.autotune`, with the same arguments.

    The first `explore` keys are timed with every configuration. After that a new key is timed with the `top` predicted
    ones, or with none if `top` is 0. With `model_dir`, a folder from `hotlap kernels train` predicts at once.
    """
    if not isinstance(top, int) or top < 0 or not isinstance(explore, int) or explore < 1:
        raise InputError(
            f"top must be a whole number from 0, and explore one from 1; they are {top!r} and {explore!r}."
        )
    options = inspect.signature(triton.autotune).bind(configs, key, *triton_args, **triton_options)
    options.apply_defaults()

    def decorate(kernel: Any) -> Any:
        return LearningAutotuner(kernel, options.arguments, top, explore, model_dir, cache_dir)

    return decorate


class LearningAutotuner(triton.runtime.Autotuner):
    """Keeps Triton's pruning, hooks and stopwatch, and decides what they are applied to."""

    def __init__(
        self,
        fn: Any,
        options: dict[str, Any],
        top: int,
        explore: int,
        model_dir: StrPath | None,
        cache_dir: StrPath | None,
    ) -> None:
        super().__init__(fn, fn.arg_names, **options)
        self._top, self._explore, self._model_dir, self._cache_dir = top, explore, model_dir, cache_dir
        self._stopwatch = (getattr(options["do_bench"], "__qualname__", None), bool(options.get("use_cuda_graph")))
        self._advisors: dict[str, Advisor] = {}
        self._lock = threading.RLock()
        self._forms: dict[tuple[Any, ...], tuple[Any, Any]] = {}
        self._repeats: dict[tuple[Any, ...], tuple[Any, Any, dict[str, Any]]] = {}

    @property
    def records_file(self) -> Path:
        """The timings on the current device, which `hotlap kernels train` and `evaluate` can read."""
        return self._advisor().records_file

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if len(self.configs) == 1:
            return self._launch(self.configs[0], dict(zip(self.arg_names, args, strict=False)) | kwargs, args, kwargs)
        # The hot path: a call that is spelt as an earlier one was needs no names put to its arguments.
        values = (*args, *kwargs.values())
        form = (*kwargs, *map(type, values))
        pick_keys, pick_tensors = self._forms.get(form) or self._read_form(form, values, kwargs)
        spelling = (pick_keys, pick_keys(values), *map(_DTYPE, pick_tensors(values)))
        key, config, settings = self._repeats.get(spelling, _UNSEEN)
        if config and self.cache.get(key) is config:
            self.best_config = config
            return self.fn.run(*args, **kwargs, **settings)
        named = {**dict(zip(self.arg_names, args, strict=False)), **kwargs}
        arguments = [named[name] for name in self.arg_names if name in named]
        dtypes = [str(argument.dtype) for argument in arguments if hasattr(argument, "dtype")]
        key = (*(named[name] for name in self.keys if name in named), *dtypes)
        if (config := self.cache.get(key)) is None:
            with self._lock:
                if (config := self.cache.get(key)) is None:
                    return self._tune_and_launch(key, self._problem(named, dtypes), named, args, kwargs)
        if config.pre_hook is None:
            self._repeats[spelling] = (key, config, config.all_kwargs())
        return self._launch(config, named, args, kwargs)

    def _read_form(self, form: tuple[Any, ...], values: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """Functions that pick the key's values and the tensors from a call that is spelt like this one."""
        names = [*self.arg_names[: len(values) - len(kwargs)], *kwargs]
        keys = [at for at, name in enumerate(names) if name in self.keys]
        tensors = [at for at, value in enumerate(values) if hasattr(value, "dtype")]
        # With one place, itemgetter would give no tuple.
        pickers = (operator.itemgetter(*at, at[0]) if at else lambda _: () for at in (keys, tensors))
        self._forms[form] = picked = (next(pickers), next(pickers))
        return picked

    def _launch(self, config: Any, named: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.best_config = config
        if config.pre_hook is not None:
            config.pre_hook({**named, **config.all_kwargs()})
        return self.fn.run(*args, **kwargs, **config.all_kwargs())

    def _tune_and_launch(
        self, key: Any, problem: dict[str, Any], named: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        started, advisor = time.perf_counter(), self._advisor()
        self.nargs: dict[str, Any] | None = dict(zip(self.arg_names, args, strict=False))
        configs = list(self.prune_configs(kwargs))
        described = [_described(config) for config in configs]
        advice = advisor.advise(problem, described)
        times, reserve, fresh = dict(advice.known), list(advice.reserve), []
        self.configs_timings: dict[Any, Any] = {}

        def measure(at: int) -> None:
            result = self.configs_timings[configs[at]] = self._bench(*args, config=configs[at], **kwargs)
            times[at] = float(result[0] if isinstance(result, list | tuple) else result)
            fresh.append(at)

        def launch(at: int) -> bool:
            self.pre_hook({**named, **configs[at].all_kwargs()}, reset_only=True)
            try:
                self._launch(configs[at], named, args, kwargs)
            except _CANNOT_LAUNCH:
                return False
            return True

        try:
            with kept_arguments(named.values() if advice.to_time or self._top else ()) as kept:
                for at in advice.to_time:
                    measure(at)
                while self._top and reserve and not any(map(math.isfinite, times.values())):
                    measure(reserve.pop(0))
                timed = sorted((at for at in times if math.isfinite(times[at])), key=lambda at: (times[at], at))
                compared = timed[:_COMPARED] if fresh or self._top else []
                wrong = dissenters(kept, launch, compared, len(configs), self.base_fn.__name__)
        finally:
            self.nargs = None
        # If everything failed, launching one anyway raises Triton's own account of why.
        choices = [at for at in timed + reserve if at not in wrong] or [min(set(range(len(configs))) - wrong)]
        if any(math.isfinite(times[at]) for at in times) and fresh:
            timings = [(described[at], times[at] if math.isfinite(times[at]) else None) for at in fresh]
            advisor.add(Record(problem, timings, complete=len(times) == len(configs)))
        self.bench_time = time.perf_counter() - started
        for at in choices:
            self.pre_hook({**named, **configs[at].all_kwargs()}, reset_only=True)
            try:
                result = self._launch(configs[at], named, args, kwargs)
            except _CANNOT_LAUNCH:
                if at == choices[-1]:
                    raise
                continue
            self.cache[key] = configs[at]
            if triton.knobs.autotuning.print:
                print(
                    f"hotlap autotuning for {self.base_fn.__name__} with key {key}: timed {len(fresh)} of "
                    f"{len(configs)} configurations in {self.bench_time:.2f} s, and selected {configs[at]}"
                )
            return result

    def _problem(self, named: dict[str, Any], dtypes: list[str]) -> dict[str, Any]:
        problem = {name: _storable(named[name]) for name in self.keys if name in named}
        names = list(map(dtype_name, dtypes))
        if names:
            taken = "dtype" in map(column_name, problem)
            problem["tensor_dtypes" if taken else "dtype"] = names[0] if len(set(names)) == 1 else " ".join(names)
        return problem

    def _advisor(self) -> Advisor:
        device = _device_name()
        if device not in self._advisors:
            source = self.fn
            while not hasattr(source, "cache_key") and hasattr(source, "fn"):
                source = source.fn
            # Triton's key covers the functions that the kernel calls. The interpreter has none.
            code = getattr(source, "cache_key", None) or inspect.getsource(self.base_fn)
            identity = repr((code, device, triton.__version__, list(self.keys), self._stopwatch))
            name = f"{self.base_fn.__name__[:80]}-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
            given = None if self._model_dir is None else open_model(Path(self._model_dir).expanduser())
            self._advisors[device] = Advisor(
                cache_root(self._cache_dir) / "kernels" / name, self._top, self._explore, given
            )
        return self._advisors[device]


def _device_name() -> str:
    if triton.knobs.runtime.interpret:
        return "interpreter"
    try:
        driver = triton.runtime.driver.active
    except RuntimeError as error:
        raise DeviceError(f"autotune needs a GPU, and Triton found none ({brief(error)}).") from error
    name = getattr(driver.get_device_interface(), "get_device_name", lambda: "")()
    return f"{name} {driver.get_current_target()}"


def _described(config: Any) -> dict[str, Any]:
    return {name: _storable(value) for name, value in config.all_kwargs().items()}


def _storable(value: Any) -> Any:
    if isinstance(value, triton.language.constexpr):
        value = value.value
    elif getattr(value, "shape", None) == ():
        value = value.item()
    return value if isinstance(value, int | float) and abs(value) <= LARGEST_SIZE else str(value)
