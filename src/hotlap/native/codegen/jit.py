"""Compiling kernels into this process, each once, or into an object file."""

import ctypes
import threading
from collections.abc import Container, Iterable
from typing import Any

from hotlap.native.codegen.builder import Emitter, Function
from hotlap.native.codegen.targets import InstructionSet, llvm, machine_for
from hotlap.system import forks

_lock = threading.Lock()  # no fork happens while it is held
_libraries: dict[InstructionSet, "_Library"] = {}


def addresses(target: InstructionSet, emitters: Iterable[Emitter]) -> list[int]:
    """They stay valid until the process ends."""
    wanted, library = list(emitters), _libraries.get(target)
    if library and None not in (known := [library.addresses.get(each) for each in wanted]):
        return known  # type: ignore[return-value]
    with forks.holding_off_forks(), _lock:
        library = _libraries.get(target) or _libraries.setdefault(target, _Library(target))
        library.compile(wanted)
    return [library.addresses[each] for each in wanted]


class _Library:
    def __init__(self, target: InstructionSet) -> None:
        self.target, self.addresses = target, dict[Emitter, int]()
        self._symbols: dict[Emitter, str] = {}
        self._machine = machine_for(target)
        self._engine = llvm().create_mcjit_compiler(llvm().parse_assembly(""), self._machine)
        # Never freed, not even at exit, when a thread may still be in its code.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def compile(self, emitters: list[Emitter]) -> None:
        text, written = _text(self.target, emitters, self._symbols, self.addresses)
        if written:
            self._engine.add_module(_module(text, self._machine))
            self._engine.finalize_object()
            self.addresses |= {each: self._engine.get_function_address(self._symbols[each]) for each in written}


def object_file(target: InstructionSet, triple: str, emitters: list[Emitter], table: str) -> bytes:
    """For a linker. Its one symbol, `table`, is an array of the functions' addresses."""
    symbols, machine = dict[Emitter, str](), machine_for(target, triple)
    text, _ = _text(target, emitters, symbols, ())
    entries = ", ".join(f"ptr @{symbols[each]}" for each in emitters)
    module = _module(f"{text}\n@{table} = hidden constant [{len(emitters)} x ptr] [{entries}]", machine)
    for symbol in symbols.values():
        module.get_function(symbol).linkage = "internal"
    return machine.emit_object(module)


def _text(
    target: InstructionSet, emitters: list[Emitter], symbols: dict[Emitter, str], compiled: Container[Emitter]
) -> tuple[str, list[Emitter]]:
    """The functions that are not yet compiled, with those that they call, and which they are. It adds to `symbols`."""
    pending: list[Emitter] = []

    def symbol_of(emitter: Emitter) -> str:
        if emitter not in compiled and emitter not in pending:
            pending.append(emitter)
        return symbols.setdefault(emitter, f"{getattr(emitter[0], '__name__', '')}.{len(symbols)}")

    for emitter in emitters:
        symbol_of(emitter)
    texts, declarations = {}, dict[str, str]()
    for emitter in pending:  # which grows by the functions that each one calls
        function, symbol = Function(target, symbol_of), symbols[emitter]
        write: Any = emitter[0]
        write(function, *emitter[1:])
        texts[symbol] = function.text(symbol)
        declarations |= function.declarations
    return "\n".join([*texts.values(), *(text for name, text in declarations.items() if name not in texts)]), pending


def _module(text: str, machine: Any) -> Any:
    binding = llvm()
    module = binding.parse_assembly(text, binding.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # The kernels come unrolled and vectorised, so LLVM's usual passes would only take time.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_dead_code_elimination_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    return module
