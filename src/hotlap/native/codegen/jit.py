"""Compiling kernels into this process, each once."""

import ctypes
import threading
from collections.abc import Iterable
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
        pending: list[Emitter] = []

        def symbol_of(emitter: Emitter) -> str:
            if emitter not in self.addresses and emitter not in pending:
                pending.append(emitter)
            return self._symbols.setdefault(emitter, f"{getattr(emitter[0], '__name__', '')}.{len(self._symbols)}")

        for emitter in emitters:
            symbol_of(emitter)
        texts, declarations = {}, dict[str, str]()
        for emitter in pending:  # which grows by the functions that each one calls
            function, symbol = Function(self.target, symbol_of), self._symbols[emitter]
            write: Any = emitter[0]
            write(function, *emitter[1:])
            texts[symbol] = function.text(symbol)
            declarations |= function.declarations
        if pending:
            self._add("\n".join([*texts.values(), *(text for name, text in declarations.items() if name not in texts)]))
            self.addresses |= {each: self._engine.get_function_address(self._symbols[each]) for each in pending}

    def _add(self, text: str) -> None:
        binding = llvm()
        module = binding.parse_assembly(text, binding.create_context())
        module.triple, module.data_layout = self._machine.triple, str(self._machine.target_data)
        module.verify()
        # The kernels come unrolled and vectorised, so LLVM's usual passes would only take time.
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_dead_code_elimination_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, binding.create_pass_builder(self._machine, binding.create_pipeline_tuning_options()))
        self._engine.add_module(module)
        self._engine.finalize_object()
