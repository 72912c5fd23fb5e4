"""The devices of `--assume-device`, which checks a spec against hardware that the daemon does not have."""

import re

from tunerd_proto.v1 import Device, Machine
from tunerd_trainer.core.choices import OPTIMIZERS, QUANTIZATIONS, TRACKERS, VIDEO_LIBRARIES
from tunerd_trainer.hardware.topology import MAX_PROCESSES
from tunerd_trainer.problems import refusal

LIBRARIES = sorted(
    {"diffusers", "transformers", "peft", "accelerate", "triton", *TRACKERS, *VIDEO_LIBRARIES}
    | {facts.library for table in (OPTIMIZERS, QUANTIZATIONS) for facts in table.values()}
)

# The fraction of a GPU's nominal memory that torch can use, and of a Mac's memory that Metal recommends using.
CARD_SHARE, MAC_SHARE = 0.98, 0.75

# The compute capability, and the nominal memory in GiB.
NVIDIA_CARDS = {
    "t4": (75, 15),
    "v100": (70, 16),
    "a10g": (86, 22.5),
    "l4": (89, 22.5),
    "l40s": (89, 45),
    "rtx3090": (86, 24),
    "rtx4090": (89, 24),
    "rtx5090": (120, 32),
    "a100": (80, 80),
    "h100": (90, 80),
    "h200": (90, 141),
}
AMD_CARDS = {"mi300x": 192}
MACS = {"m1": 64, "m2": 64, "m3": 64, "m4": 64}
ASSUMABLE = (*NVIDIA_CARDS, *AMD_CARDS, *MACS)
ASSUMED = "assumed"  # Replaces a library's version or the compiler's path.


def cuda_device(index: int, name: str, memory: float, compute_capability: int) -> Device:
    """A compute capability of 0 stands for an AMD card."""
    device = Device(id=f"cuda:{index}", kind="cuda", name=name, memory_bytes=int(memory))
    device.compute_capability, device.native_bf16 = compute_capability, not 0 < compute_capability < 80
    return device


def apple_device(name: str, memory: float) -> Device:
    return Device(id="mps", kind="mps", name=name, memory_bytes=int(memory), native_bf16=not re.search(r"\bM1\b", name))


def assumed_machine(description: str, real: Machine, count: int = 1) -> Machine:
    """A machine with `count` of the named GPU (or one Mac), the daemon's CPU, every optional library and a compiler."""
    match = re.fullmatch(r"(\w+)(?:-([1-9]\d{0,3})gb?)?", description.lower())
    if not match or match[1] not in ASSUMABLE:
        fix = f"Use one of {', '.join(ASSUMABLE)}. A suffix sets the memory, as in a100-40g."
        raise refusal("UNKNOWN_VALUE", f"{description!r} is not a known device.", fix, field="assume_device")
    name, gib = match[1], int(match[2] or 0)
    if name in MACS:
        device = apple_device(f"Apple {name.upper()}", (gib or MACS[name]) * 2**30 * MAC_SHARE)
    else:
        capability, usual = NVIDIA_CARDS.get(name) or (0, AMD_CARDS[name])
        device = cuda_device(0, name.upper(), (gib or usual) * 2**30 * CARD_SHARE, capability)
    libraries = {library: real.libraries.get(library, ASSUMED) for library in LIBRARIES}
    devices = [device] * (1 if name in MACS else max(1, min(count, MAX_PROCESSES)))
    return Machine(devices=[*devices, real.devices[-1]], libraries=libraries, compiler=ASSUMED)


def is_assumed(machine: Machine) -> bool:
    return machine.compiler == ASSUMED
