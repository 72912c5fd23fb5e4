"""Asks torch about this machine's devices."""

import gc
import importlib.util
import os
import platform
import resource
import shutil
import sys
from contextlib import suppress
from importlib import metadata

import psutil
import torch

from tunerd_proto.v1 import Device, Machine, RunSpec
from tunerd_trainer.core.choices import COMFORTABLE_SHARE
from tunerd_trainer.hardware.cgroup import memory_limit
from tunerd_trainer.hardware.known_devices import LIBRARIES, apple_device, cuda_device
from tunerd_trainer.problems import refusal


def describe_machine() -> Machine:
    devices = _cuda_devices()
    if torch.backends.mps.is_available():
        devices.append(apple_device(torch.backends.mps.get_name(), torch.mps.recommended_max_memory()))
    features = torch.cpu.get_capabilities()
    name = f"{platform.machine()} CPU with {torch.backends.cpu.get_cpu_capability()}"
    native_bf16 = any(features.get(feature) for feature in ("avx512_bf16", "amx_bf16", "bf16"))
    devices.append(Device(id="cpu", kind="cpu", name=name, memory_bytes=_host_memory(), native_bf16=native_bf16))
    compiler = shutil.which(os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++"))
    machine = Machine(devices=devices, compiler=compiler or "", threads=torch.get_num_threads())
    for library in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            machine.libraries[library] = metadata.version(library)
    if "triton" not in machine.libraries and importlib.util.find_spec("triton"):  # ROCm's package has another name.
        machine.libraries["triton"] = "unknown"
    return machine


def claim_device(device: torch.device, spec: RunSpec) -> None:
    """Sets this process up to compute on `device`. Call it before anything else touches the device."""
    if spec.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    if device.type == "cuda":
        _expand_segments()
        torch.cuda.set_device(device)  # Otherwise stray allocations would create a context on another run's GPU.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = spec.tf32


def seed_libraries(device: torch.device, seed: int) -> None:
    """Avoids `torch.manual_seed`, which also captures a stack trace for each device type that is not in use."""
    torch.default_generator.manual_seed(seed)
    if device.type in ("cuda", "mps"):
        getattr(torch, device.type).manual_seed(seed)


def host_has_room(size: int) -> bool:
    """Requires twice `size`, since a container's other processes count against its limit too."""
    return 2 * size <= free_memory(torch.device("cpu"), psutil.Process().memory_info().rss)


def pinnable_bytes(processes: int) -> float:
    """Each process's share of the host's memory, for a run of this many on all nodes."""
    return COMFORTABLE_SHARE * _host_memory() / min(processes, torch.cuda.device_count() or processes)


def free_memory(device: torch.device, reserved_bytes: int) -> int:
    """The bytes that are free now, and would still be free if another process grew to `reserved_bytes`."""
    host = (psutil.virtual_memory().available, _host_memory())
    free, total = torch.cuda.mem_get_info(device) if device.type == "cuda" else host
    return max(0, min(int(free), int(total) - reserved_bytes))


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator has its own exception type. cuDNN reports OOM for a workspace as finding no engine."""
    signs = ("out of memory", "can't allocate memory", "ALLOC_FAILED", "ALLOCATION_FAILED", "unable to find an engine")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in signs)


def release_memory(device: torch.device) -> None:
    if device.type != "cpu":
        gc.collect()
        getattr(torch, device.type).empty_cache()


def _expand_segments() -> None:
    """Buckets of many shapes fragment GPU memory without expandable segments. The user's allocator settings win."""
    if not torch.version.hip and not any(map(os.environ.get, ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"))):
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


def _cuda_devices() -> list[Device]:
    """Initializes CUDA first: until then torch counts GPUs through NVML, which works even with too old a driver."""
    try:
        if torch.cuda.device_count():
            torch.cuda.init()
    except RuntimeError as error:
        reason = f"There is a GPU, but CUDA {torch.version.cuda} does not start on it: {error}"
        fix = "Upgrade the driver, or install torch's build for an older CUDA. CUDA_VISIBLE_DEVICES= hides the GPU."
        raise refusal("CUDA_BROKEN", reason, fix) from error
    return [_cuda_device(index) for index in range(torch.cuda.device_count())]


def _cuda_device(index: int) -> Device:
    card = torch.cuda.get_device_properties(index)
    device = cuda_device(index, card.name, card.total_memory, 0 if torch.version.hip else 10 * card.major + card.minor)
    device.uuid = "" if torch.version.hip else f"GPU-{card.uuid}"
    return device


def _host_memory() -> int:
    return int(min(psutil.virtual_memory().total, memory_limit()))
