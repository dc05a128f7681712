"""The instruction sets that the kernels are built for, and which of them this CPU has."""

from dataclasses import dataclass

from llvmlite import binding as llvm


@dataclass(frozen=True)
class Isa:
    name: str
    features: tuple[str, ...]  # what the CPU must have; with none, the instructions are spelt in plain LLVM vectors
    sums_quads: bool  # one instruction adds four byte products into 32 bits; otherwise two go into 16
    lanes: int  # outputs across a register tile
    integer_rows: tuple[int, ...]  # heights of the register tiles, tallest first
    float_rows: tuple[int, ...]
    streams: int = 4  # panels that a few rows read side by side: Zen 3 draws a quarter more from memory that way


# 6 x 32 takes 12 registers for a group's integer sums and 12 for the float totals, of 32.
AVX512 = Isa("avx512", ("avx512f", "avx512bw", "avx512vl", "avx512vnni"), True, 32, (6, 4, 2, 1), (8, 4, 3, 1), 1)
AVX2 = Isa("avx2", ("avx2", "fma", "f16c"), False, 16, (4, 3, 2, 1), (4, 3, 2, 1))
GENERIC = Isa("generic", (), False, 16, (2, 1), (4, 1))
ISAS = {isa.name: isa for isa in (AVX512, AVX2, GENERIC)}


def supported() -> list[Isa]:
    """Return the instruction sets that this CPU runs, fastest first."""
    host = llvm.get_host_cpu_features()
    return [isa for isa in ISAS.values() if all(host.get(feature) for feature in isa.features)]


def target_features(isa: Isa) -> str:
    """Return the LLVM features to compile with. A step down from AVX-512 must leave all of AVX-512 behind."""
    host = llvm.get_host_cpu_features()
    if isa is not AVX512:
        host.update({feature: False for feature in host if feature.startswith(("avx512", "avx10"))})
    return str(host.flatten())
