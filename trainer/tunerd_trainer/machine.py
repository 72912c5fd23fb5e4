"""Asks torch about this machine's devices."""

import gc
import os
import platform
import resource
import sys
from importlib import metadata

import psutil
import torch

from tunerd_proto.v1.capabilities_pb2 import Device, Machine

LIBRARIES = ("torch", "diffusers", "transformers", "peft", "accelerate")


def describe_machine() -> Machine:
    devices = [_cuda_device(index) for index in range(torch.cuda.device_count())]
    if torch.backends.mps.is_available():
        devices.append(
            Device(
                id="mps",
                kind="mps",
                name=torch.backends.mps.get_name(),
                memory_bytes=torch.mps.recommended_max_memory(),
            )
        )
    name = f"{platform.machine()}, {torch.get_num_threads()} threads"
    devices.append(Device(id="cpu", kind="cpu", name=name, memory_bytes=psutil.virtual_memory().total))
    return Machine(devices=devices, libraries={library: metadata.version(library) for library in LIBRARIES})


def claim_device(device: torch.device, *, deterministic: bool) -> None:
    """Sets this process up to compute on `device`. Call it before anything else touches the device."""
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    if device.type == "cuda":
        torch.cuda.set_device(device)  # Or stray allocations would put a context on another run's card.


def free_memory(device: torch.device) -> int:
    return int(torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available)


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def release_memory(device: torch.device) -> None:
    if device.type != "cpu":
        gc.collect()
        getattr(torch, device.type).empty_cache()


def _cuda_device(index: int) -> Device:
    card = torch.cuda.get_device_properties(index)
    native_bf16 = torch.version.hip is not None or card.major >= 8
    return Device(
        id=f"cuda:{index}", kind="cuda", name=card.name, memory_bytes=card.total_memory, native_bf16=native_bf16
    )
