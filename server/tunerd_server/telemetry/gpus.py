"""Usage metrics for each NVIDIA GPU, read from NVML at every scrape. NVML creates no CUDA context."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import pynvml
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from tunerd_proto.v1 import Device


class GpuCollector(Collector):
    def __init__(self, devices: Sequence[Device]) -> None:
        self._cards = {}
        for device in (device for device in devices if device.uuid):
            with suppress(pynvml.NVMLError):
                pynvml.nvmlInit()
                # By UUID, since NVML numbers the cards differently from CUDA.
                self._cards[device.id] = pynvml.nvmlDeviceGetHandleByUUID(device.uuid)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        busy, used, total = (
            GaugeMetricFamily(f"tunerd_gpu_{name}", meaning, labels=["device"])
            for name, meaning in (
                ("utilization_ratio", "The share of the time that a kernel was running."),
                ("memory_used_bytes", "The card's memory in use, by any process."),
                ("memory_size_bytes", "The card's memory."),
            )
        )
        for device, card in self._cards.items():
            with suppress(pynvml.NVMLError):  # A card may have fallen off the bus, or be a slice with no utilization.
                memory = pynvml.nvmlDeviceGetMemoryInfo(card)
                used.add_metric([device], memory.used)
                total.add_metric([device], memory.total)
                busy.add_metric([device], pynvml.nvmlDeviceGetUtilizationRates(card).gpu / 100)
        yield from (busy, used, total)
