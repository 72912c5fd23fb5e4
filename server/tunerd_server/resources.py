"""What all the runs of one daemon share."""

from dataclasses import dataclass
from pathlib import Path

from tunerd_server.devices import DevicePool
from tunerd_server.metrics import Metrics
from tunerd_server.processes import Launcher
from tunerd_server.store import Store


@dataclass(frozen=True)
class Resources:
    state_dir: Path
    store: Store
    launcher: Launcher
    devices: DevicePool
    metrics: Metrics

    @property
    def runs_dir(self) -> Path:
        return self.state_dir / "runs"

    @property
    def cache_dir(self) -> Path:
        return self.state_dir / "cache"
