"""The node count and this node's rank, from the environment variables that torchrun and Kubeflow Trainer use."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from tunerd_trainer.problems import refusal


@dataclass(frozen=True)
class Cluster:
    nodes: int = 0  # 0 if the daemon was not started as part of a cluster.
    node_rank: int = 0
    processes_per_node: int = 0  # 0 means one process per GPU.
    address: str = "127.0.0.1"
    port: int = 29500

    @classmethod
    def of(cls, environment: Mapping[str, str]) -> "Cluster":
        def number(name: str, default: int, low: int, high: int) -> int:
            text = re.sub(r"^(\d+):\1$", r"\1", environment.get(name, "").strip())  # torchrun's MIN:MAX.
            if text and not (re.fullmatch("[0-9]{1,5}", text) and low <= int(text) <= high):
                raise refusal("BAD_CLUSTER", f"{name} is {text!r}.", f"Give one number from {low} to {high}.")
            return int(text or default)

        if not (nodes := number("PET_NNODES", 0, 1, 1024)):
            return cls()
        for name in ("PET_NODE_RANK", "PET_MASTER_ADDR"):
            if nodes > 1 and not environment.get(name):
                raise refusal("BAD_CLUSTER", f"PET_NNODES is {nodes}, but {name} is not set.", "Set it on every node.")
        is_automatic = environment.get("PET_NPROC_PER_NODE") in ("auto", "gpu", "cpu")
        return cls(
            nodes,
            number("PET_NODE_RANK", 0, 0, nodes - 1),
            0 if is_automatic else number("PET_NPROC_PER_NODE", 0, 1, 1024),
            environment.get("PET_MASTER_ADDR") or cls.address,
            number("PET_MASTER_PORT", cls.port, 1, 65535),
        )


ONE_MACHINE = Cluster()
