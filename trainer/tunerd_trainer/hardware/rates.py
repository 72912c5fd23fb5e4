"""How fast a device computes and copies, for the predicted step time. The figures are the makers' dense peaks."""

import re
from dataclasses import dataclass, replace

from tunerd_proto.v1 import Device
from tunerd_trainer.hardware.known_devices import NVIDIA_CARDS


@dataclass(frozen=True)
class Rates:
    name: str
    # In 10**12 operations a second.
    fp32: float
    half: float  # bf16 or fp16, accumulated in fp32. TF32 has half this rate, and fp8 twice.
    int8: float
    # In GB a second.
    memory: float
    from_host: float


KNOWN = (
    Rates("t4", 8, 65, 130, 320, 12),
    Rates("v100", 14, 112, 56, 900, 12),
    Rates("a10g", 31, 70, 140, 600, 24),
    Rates("l4", 30, 121, 242, 300, 24),
    Rates("l40s", 92, 362, 733, 864, 24),
    Rates("rtx3090", 36, 71, 284, 936, 24),
    Rates("rtx4090", 83, 165, 660, 1008, 24),
    Rates("rtx5090", 105, 210, 838, 1792, 48),
    Rates("a100", 19.5, 312, 624, 2039, 24),
    Rates("h100", 67, 989, 1979, 3350, 48),
    Rates("h200", 67, 989, 1979, 4800, 48),
    Rates("mi300x", 163, 1307, 2615, 5300, 48),
    Rates("m4-max", 16, 16, 16, 546, 546),  # It stands for every Mac.
)
# One core. The AVX2 one is measured; AVX-512 has twice its width, and VNNI four products in place of one.
AVX2_CORE, AVX512_CORE = Rates("cpu", 0.085, 0.012, 0.18, 8, 8), Rates("cpu", 0.15, 0.02, 0.6, 8, 8)


def rates_of(device: Device, threads: float) -> Rates:
    """An unknown card gets the rates of the known one that is nearest in compute capability, and then in memory."""
    if device.kind == "cpu":
        core = AVX512_CORE if "AVX512" in device.name else AVX2_CORE
        half = 2 * core.fp32 if device.native_bf16 else core.half
        rates = {"fp32": core.fp32, "half": half, "int8": core.int8, "memory": core.memory}
        return replace(core, **{name: rate * threads for name, rate in rates.items()})  # type: ignore[arg-type]
    known = {rates.name: rates for rates in KNOWN}
    if not device.compute_capability:
        return known["m4-max" if device.kind == "mps" else "mi300x"]
    words = re.findall(r"[a-z0-9]+", device.name.lower().replace("rtx ", "rtx"))

    def distance(name: str) -> tuple[bool, int, float]:
        capability, gib = NVIDIA_CARDS[name]
        return name not in words, abs(capability - device.compute_capability), abs(gib - device.memory_bytes / 2**30)

    return known[min(NVIDIA_CARDS, key=distance)]
