"""The processes of one run. Rank 0 runs the loop, and broadcasts a command for all that the others must join in."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import distributed

from tunerd_proto.internal import RankCommand

NO_TIMEOUT = timedelta(days=3650)


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    world_size: int = 1
    # A group of its own, with no timeout: between two commands may lie a validation, or a pause of a week.
    commands: "distributed.ProcessGroup | None" = None

    @classmethod
    def join(cls, device: torch.device, timeout: timedelta | None = None) -> "Ranks":
        """Meets the others, by the variables that torch's launcher sets."""
        os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")  # Or each algorithm would take its memory at its first use.
        distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=timeout)
        if device.type == "cuda":  # NCCL takes its memory at its first use, which must not wait for a step's peak.
            torch.cuda.set_device(device)
            distributed.all_reduce(torch.zeros(1, device=device))
        commands = distributed.new_group(backend="gloo", timeout=NO_TIMEOUT)
        return cls(distributed.get_rank(), distributed.get_world_size(), commands)

    def close(self) -> None:
        if self.world_size > 1:
            distributed.destroy_process_group()

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def share_of(self, slots: int) -> range:
        """This rank's slots of a batch. Rank 0 has other work too, so it never gets more than another."""
        return range(slots * self.rank // self.world_size, slots * (self.rank + 1) // self.world_size)

    def broadcast_command(self, command: RankCommand) -> None:
        """Does nothing except on rank 0 of several."""
        if self.is_main and self.world_size > 1:
            data = torch.frombuffer(bytearray(command.SerializeToString()), dtype=torch.uint8)
            for message in (torch.tensor([len(data)]), data):
                distributed.broadcast(message, 0, self.commands)

    def receive_command(self) -> RankCommand:
        distributed.broadcast(length := torch.zeros(1, dtype=torch.int64), 0, self.commands)
        distributed.broadcast(data := torch.empty(int(length), dtype=torch.uint8), 0, self.commands)
        return RankCommand.FromString(data.numpy().tobytes())

    def all_max(self, numbers: Sequence[int]) -> list[int]:
        """The greatest of all the ranks' lists. It is exchanged on the CPU, so it does not wait for the device."""
        lists = [torch.zeros(len(numbers), dtype=torch.int64) for _ in range(self.world_size)]
        distributed.all_gather(lists, torch.tensor(numbers))
        return max(each.tolist() for each in lists)


SINGLE_PROCESS = Ranks()


class OutOfStepError(RuntimeError):
    """The others have begun a collective that this process could not join."""


def is_group_broken(error: BaseException) -> bool:
    """If so, only a restart helps. Gloo has no exception of its own."""
    is_gloos = type(error) is RuntimeError and "/gloo/" in str(error)
    return is_gloos or isinstance(error, distributed.DistError | OutOfStepError)
