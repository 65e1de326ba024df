"""An unchangeable list of configurations, which a predictor can recognise without reading it again."""

from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from hotlap.errors import InputError

Config = Mapping[str, Any] | str


class Candidates(Sequence[Mapping[str, Any]]):
    """A frozen copy of configurations: dicts, or Composable Kernel names.

    A predictor must compare a plain list with its last copy on every call. It knows one of these by identity.
    """

    __slots__ = ("_configs", "names")

    def __init__(self, configs: Iterable[Config]) -> None:
        if isinstance(configs, str | Mapping) or not isinstance(configs, Iterable):
            raise InputError(f"Give a list of configurations, not one {type(configs).__name__}.")
        if hasattr(configs, "to_dict"):  # iterating a DataFrame would give its column names
            configs = configs.to_dict("records")
        self._configs = tuple(map(_frozen, configs))
        self.names = tuple(str(config.get("kernel_name", f"kernel_{at}")) for at, config in enumerate(self._configs))

    def __len__(self) -> int:
        return len(self._configs)

    def __getitem__(self, index: Any) -> Any:
        return self._configs[index]

    def __iter__(self) -> Any:
        return iter(self._configs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Candidates, ([dict(config) for config in self._configs],)

    def __repr__(self) -> str:
        return f"<{len(self)} candidates>"


def _frozen(config: Config) -> Mapping[str, Any]:
    if isinstance(config, str):
        return MappingProxyType({"kernel_name": config})
    if not hasattr(config, "keys"):
        raise InputError(f"A configuration is a dict or a kernel name, not {config!r}.")
    return MappingProxyType(dict(config))
