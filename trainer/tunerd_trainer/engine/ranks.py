"""The processes of one run. Rank 0 runs the loop, and broadcasts a command whenever the others must take part."""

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
    # A group of its own, with no timeout: a validation or a week-long pause may come between two commands.
    commands: "distributed.ProcessGroup | None" = None

    @classmethod
    def join(cls, device: torch.device, timeout: timedelta | None = None) -> "Ranks":
        """Joins the process group, using the environment variables that torch's launcher sets."""
        os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")  # Allocate every algorithm's buffers up front.
        distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=timeout)
        if device.type == "cuda":  # NCCL allocates at its first use. Trigger that now, not at a step's memory peak.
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
        """Does nothing on ranks above 0, or in a single process."""
        if self.is_main and self.world_size > 1:
            data = torch.frombuffer(bytearray(command.SerializeToString()), dtype=torch.uint8)
            for message in (torch.tensor([len(data)]), data):
                distributed.broadcast(message, 0, self.commands)

    def receive_command(self) -> RankCommand:
        distributed.broadcast(length := torch.zeros(1, dtype=torch.int64), 0, self.commands)
        distributed.broadcast(data := torch.empty(int(length), dtype=torch.uint8), 0, self.commands)
        return RankCommand.FromString(data.numpy().tobytes())

    def all_max(self, numbers: Sequence[int]) -> list[int]:
        """The lexicographic maximum of the ranks' lists. Exchanged on the CPU, so as not to wait for the device."""
        lists = [torch.zeros(len(numbers), dtype=torch.int64) for _ in range(self.world_size)]
        distributed.all_gather(lists, torch.tensor(numbers))
        return max(each.tolist() for each in lists)


SINGLE_PROCESS = Ranks()


class OutOfSyncError(RuntimeError):
    """The other ranks have begun a collective that this process could not join."""


def is_group_broken(error: BaseException) -> bool:
    """A broken process group needs a restart. Gloo has no exception class, so its errors are matched by text."""
    is_from_gloo = type(error) is RuntimeError and "/gloo/" in str(error)
    return is_from_gloo or isinstance(error, distributed.DistError | OutOfSyncError)
