"""The arguments of ONNX Runtime's `InferenceSession`, as `hotlap.load` takes them."""

import contextlib
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

from hotlap.backends.providers.provider import CPU_PROVIDER
from hotlap.errors import InputError
from hotlap.system import forks
from hotlap.system.inference import new_session
from hotlap.system.runtimes import import_runtime

Providers = dict[str, dict[str, str]]
"""Each provider's options, in order of precedence."""

_borrowing = threading.RLock()


@dataclass(frozen=True)
class SessionRequest:
    options: Any = None
    """The caller's own SessionOptions. Only that object has their operator libraries and providers."""
    fields: dict[str, Any] = field(default_factory=dict)
    """Its attributes that were not at their defaults when the model was loaded."""
    providers: Providers | None = None
    threads: int | None = None
    keywords: dict[str, Any] = field(default_factory=dict)
    """The constructor's others, which go to ONNX Runtime as they are."""
    falls_back: bool = False
    holder: Any = None
    """If set, a session with a copy of the options. Each build takes a copy of that, which it may change."""

    @classmethod
    def of(
        cls,
        options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        threads: Any = None,
        falls_back: Any = False,
        **keywords: Any,
    ) -> "SessionRequest | None":
        """None if nothing was asked."""
        if threads is not None and (isinstance(threads, bool) or not isinstance(threads, Integral) or threads < 0):
            raise InputError(f"threads must be a whole number, or 0 for the default, not {threads!r}.")
        if options is not None and not is_session_options(options):
            raise InputError(f"sess_options must be an onnxruntime.SessionOptions, not a {type(options).__name__}.")
        fields = {} if options is None else _changed_fields(options)
        own = fields.pop("intra_op_num_threads", 0)
        if threads and own and own != threads:
            raise InputError(f"threads={threads} and sess_options.intra_op_num_threads={own} disagree. Leave one out.")
        if isinstance(disabled := keywords.get("disabled_optimizers"), str):
            raise InputError(f"disabled_optimizers must be a list of names, such as [{disabled!r}].")
        keywords["disabled_optimizers"] = sorted(disabled or ()) or None
        given = {name: value for name, value in keywords.items() if value is not None}
        listed = listed_providers(providers, provider_options)
        request = cls(options, fields, listed, int(threads or max(own, 0)) or None, given, bool(int(falls_back or 0)))
        return None if request == cls() else request

    @property
    def is_literal(self) -> bool:
        """Whether it asks for the session that ONNX Runtime would make of these arguments."""
        return self.options is not None or self.providers is not None or bool(self.keywords)

    @property
    def has_providers(self) -> bool:
        """Whether providers were added to the options themselves, and no list replaces them."""
        return not self.providers and self.options is not None and self.options.has_providers()

    def copied(self, axes: Iterable[str] = ()) -> "SessionRequest":
        """For a model of several sessions, which are built at different times and each with settings of its own.

        The holder has one input with these axes, whose shape shows any that the options fix.
        """
        if self.options is None:
            return self
        quiet = {"enable_profiling": False, "optimized_model_filepath": "", "log_severity_level": 4}
        with borrowed(self.options, {**quiet, "intra_op_num_threads": 1, "inter_op_num_threads": 1}) as options:
            return replace(self, holder=empty_session(options, axes))


def is_session_options(value: Any) -> bool:
    return type(value).__module__.startswith("onnxruntime") and type(value).__name__ == "SessionOptions"


def fields_of(options: Any) -> dict[str, Any]:
    values = {name: getattr(options, name) for name in dir(options) if not name.startswith("_")}
    return {name: value for name, value in values.items() if not callable(value)}


def default_fields() -> dict[str, Any]:
    return fields_of(import_runtime("onnxruntime").SessionOptions())


def _changed_fields(options: Any) -> dict[str, Any]:
    defaults = default_fields()
    with _borrowing:
        return {name: value for name, value in fields_of(options).items() if value != defaults[name]}


@contextlib.contextmanager
def borrowed(options: Any, fields: Mapping[str, Any]) -> Iterator[Any]:
    """The caller's options with these attributes for a moment: ONNX Runtime has no way to copy all of them."""
    with forks.holding_off_forks(), _borrowing:
        before = {name: getattr(options, name) for name, value in fields.items() if getattr(options, name) != value}
        try:
            for name in before:
                setattr(options, name, fields[name])
            yield options
        finally:
            for name, value in before.items():
                setattr(options, name, value)


def listed_providers(providers: Any, provider_options: Any) -> Providers | None:
    """An empty list is ONNX Runtime's default, which is the CPU unless the session's options name providers."""
    if providers is None:
        if provider_options:
            raise InputError("provider_options go with providers, which were not given.")
        return None
    if isinstance(providers, str) or not isinstance(providers, Sequence):
        raise InputError(f"providers must be a list, such as ['{CPU_PROVIDER}'], not {providers!r}.")
    pairs: list[Any] = [(each, {}) if isinstance(each, str) else each for each in providers]
    if provider_options is not None:
        if not (isinstance(provider_options, list | tuple) and len(provider_options) == len(providers)):
            raise InputError("provider_options must be a list with one dict for each of the providers.")
        pairs = list(zip(providers, provider_options, strict=True))
    listed: Providers = {}
    for pair in pairs:
        match pair:
            case (str(name), Mapping() as options):
                listed.setdefault(name, {str(key): str(value) for key, value in options.items()})
            case _:
                raise InputError(
                    "Give providers as names or (name, dict) pairs, or as names with a dict for each in "
                    f"provider_options, not {pair!r}."
                )
    return listed


def empty_session(options: Any = None, axes: Iterable[str] = ()) -> Any:
    """A session on the CPU that passes its input on. The model is spelt out, as a server may be without `onnx`."""

    def part(number: int, content: bytes) -> bytes:
        size, length = len(content), bytearray()
        while size > 127:
            length.append(size & 127 | 128)
            size >>= 7
        return bytes([number << 3 | 2, *length, size]) + content

    floats, shape = b"\x08\x01", part(2, b"".join(part(1, part(2, axis.encode())) for axis in axes))
    x, y = (part(1, name) + part(2, part(1, floats + shape)) for name in (b"x", b"y"))
    graph = part(1, part(1, b"x") + part(2, b"y") + part(4, b"Identity")) + part(2, b"g") + part(11, x) + part(12, y)
    ir_version, opset = b"\x08\x07", part(8, b"\x10\x0d")
    if options is None:
        options = import_runtime("onnxruntime").SessionOptions()
        options.intra_op_num_threads = 1
    return new_session(ir_version + part(7, graph) + opset, options, [CPU_PROVIDER], enable_fallback=0)
