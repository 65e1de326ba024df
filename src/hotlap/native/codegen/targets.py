"""The instruction sets that kernels are compiled for."""

import functools
import platform
from dataclasses import dataclass
from typing import Any, Literal

from hotlap.errors import DeviceError, brief
from hotlap.hardware.cpu import cpu_info
from hotlap.system.runtimes import import_runtime


@dataclass(frozen=True)
class InstructionSet:
    name: str
    lanes: int
    """Floats in a vector."""
    registers: int
    dot: Literal["vnni", "madd", "sdot", "plain"]
    """How integers are multiplied and added: see kernels/tiles.py."""
    features: tuple[str, ...]
    """What the CPU must have, by LLVM's names."""

    @property
    def is_x86(self) -> bool:
        return "avx2" in self.features

    @property
    def panel(self) -> int:
        """The columns of a product that are computed together."""
        return self.lanes * (4 if self.registers >= 32 else 2)

    def tile_rows(self, precision: str, panel: int) -> int:
        """As many as leave registers for a step's weights, and for products that no instruction adds at once."""
        adds_at_once = precision == "fp32" or self.dot in ("vnni", "sdot")
        sums = self.panel // self.lanes * (6 if adds_at_once else 5 if self.registers >= 32 and self.is_x86 else 4)
        return min(8, (sums + 1) // (panel // self.lanes))


_AVX2 = ("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")  # x86-64-v3
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
INSTRUCTION_SETS = {
    each.name: each
    for each in (  # the best first
        InstructionSet("avx512-vnni", 16, 32, "vnni", (*_AVX512, "avx512vnni")),
        InstructionSet("avx512", 16, 32, "madd", _AVX512),
        InstructionSet("avx-vnni", 8, 16, "vnni", (*_AVX2, "avxvnni")),
        InstructionSet("avx2", 8, 16, "madd", _AVX2),
        InstructionSet("neon-dot", 4, 32, "sdot", ("neon", "dotprod")),
        InstructionSet("neon", 4, 32, "plain", ("neon",)),
        InstructionSet("portable", 4, 16, "plain", ()),
    )
}


@functools.cache
def llvm() -> Any:
    binding = import_runtime("llvmlite.binding")
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    try:
        binding.check_jit_execution()
    except OSError as error:
        raise DeviceError(f"This system does not let a program run code that it compiles ({brief(error)}).") from error
    return binding


@functools.cache
def available() -> list[InstructionSet]:
    """Those that this CPU can run, the best first."""
    machine, present = platform.machine().lower(), set[str]()
    if machine in ("aarch64", "arm64"):  # LLVM does not look for the dot product on every system
        present = {"neon", *(["dotprod"] if "asimddp" in cpu_info().features else [])}
    elif machine in ("x86_64", "amd64"):
        present = {name for name, has in llvm().get_host_cpu_features().items() if has}
    return [each for each in INSTRUCTION_SETS.values() if present.issuperset(each.features)]


def machine_for(target: InstructionSet, triple: str | None = None) -> Any:
    """With the named features and no others, so that a set runs the same code on every CPU that has it.

    It compiles into this process, or with a `triple` for a library on that system.
    """
    # Without the last, LLVM splits VNNI's instruction in two, to shorten a chain that a tile does not wait for.
    features = [*target.features, *(["fast-dpwssd"] if target.dot == "vnni" else [])]
    binding = llvm()
    features += ["evex512"] if target.lanes == 16 and binding.llvm_version_info < (22,) else []  # 22 takes it as given
    if triple:
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
    form = {"reloc": "pic", "codemodel": "small"} if triple else {"jit": True}
    return binding.Target.from_triple(triple or binding.get_process_triple()).create_target_machine(
        cpu="x86-64-v3" if target.is_x86 else "", features=",".join(f"+{name}" for name in features), opt=2, **form
    )
