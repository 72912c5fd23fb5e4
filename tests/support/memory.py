"""Measures where weights lie, and how much memory torch takes."""

import gc

import psutil
import torch
from torch.profiler import ProfilerActivity, profile

from tunerd_trainer.models.quantization import quantizable_layers


def share_left_in_files(model):
    """Of the weights that would be packed, by where the kernel says that they lie."""
    maps = (
        each
        for each in psutil.Process().memory_maps(grouped=False)
        if each.path.startswith("/") and ".so" not in each.path
    )
    spans = [range(*(int(end, 16) for end in each.addr.split("-"))) for each in maps]
    weights = [next(model.get_submodule(name).parameters()) for name in quantizable_layers(model)]
    mapped = [weight for weight in weights if any(weight.data_ptr() in span for span in spans)]
    return sum(weight.numel() for weight in mapped) / sum(weight.numel() for weight in weights)


class PeakMeter:
    """Of all that torch's allocator has handed out since the meter was made."""

    def __init__(self, device):
        gc.collect()  # Or the profiler would count earlier tensors as freed while it runs.
        self._device, self._live = device, 0

    def peak_of(self, work):
        if self._device == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            work()
            return torch.cuda.max_memory_allocated()
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            work()
        events = (event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]")
        peak = self._live
        for event in sorted(events, key=lambda event: event.start_ns()):
            self._live += event.nbytes()
            peak = max(peak, self._live)
        return peak
