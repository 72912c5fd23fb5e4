import asyncio
import threading
from types import SimpleNamespace

import pynvml
from prometheus_client import CollectorRegistry

from tests.support.programs import http_status
from tunerd_proto.v1.capabilities_pb2 import Device
from tunerd_server.api import monitoring
from tunerd_server.telemetry.gpus import GpuCollector


def test_each_card_is_found_by_its_uuid_and_one_that_is_lost_costs_no_other(monkeypatch):
    def memory(card):
        if card == "lost":
            raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
        return SimpleNamespace(used=3, total=8)

    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", {"GPU-a": "lost", "GPU-b": "healthy"}.get)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", memory)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", lambda card: SimpleNamespace(gpu=75))
    collector = GpuCollector([Device(id="cuda:0", uuid="GPU-a"), Device(id="cuda:1", uuid="GPU-b"), Device(id="cpu")])

    samples = [(each.labels["device"], each.value) for family in collector.collect() for each in family.samples]

    assert samples == [("cuda:1", 0.75), ("cuda:1", 3), ("cuda:1", 8)]


def test_a_daemon_whose_loop_is_stuck_is_not_alive(monkeypatch):
    async def statuses():
        url = monitoring.serve_monitoring(
            "127.0.0.1:0", lambda *scrape: CollectorRegistry(), lambda: False
        ).removesuffix("metrics")
        found = [await asyncio.to_thread(http_status, url + probe) for probe in ("readyz", "healthz")]
        monkeypatch.setattr(monitoring, "PATIENCE_SECONDS", 0.1)
        (asking := threading.Thread(target=lambda: found.append(http_status(f"{url}healthz")))).start()
        asking.join()
        return found

    assert asyncio.run(statuses()) == [503, 200, 503]
