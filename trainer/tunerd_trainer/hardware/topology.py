"""How a run's processes are spread over machines and devices."""

from tunerd_proto.v1 import Machine, RunSpec

MAX_PROCESSES = 1024
MIN_CPU_SLOTS = 4  # So that several processes can be tried on any machine.


def slots(machine: Machine, kind: str) -> int:
    """The most processes that a run may have on each node."""
    if kind == "cpu":
        return machine.processes_per_node or (1 if machine.nodes > 1 else max(MIN_CPU_SLOTS, machine.threads))
    cards = sum(device.kind == kind for device in machine.devices)
    return min(cards, machine.processes_per_node or cards)


def default_processes(machine: Machine, kind: str) -> int:
    """A job that was given several machines or GPUs through `PET_NNODES` uses all of them by default."""
    per_node = max(1, machine.processes_per_node) if kind == "cpu" else slots(machine, kind)
    return max(1, machine.nodes * per_node)


def possible_processes(machine: Machine, kind: str) -> list[int]:
    """The valid process counts: part or all of node 0, or several whole nodes."""
    per_node = slots(machine, kind)
    return [*range(1, per_node + 1), *(nodes * per_node for nodes in range(2, machine.nodes + 1))]


def local_processes(spec: RunSpec, machine: Machine) -> int:
    return max(1, min(spec.processes, slots(machine, spec.device)))
