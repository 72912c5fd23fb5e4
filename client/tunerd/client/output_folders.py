"""Opens the run in the output folder of `tunerd train`, through that command's daemon or through a private one."""

import fcntl
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tunerd.client.client import Client
from tunerd.client.handles import RunHandle
from tunerd.client.private_daemon import accepts, private_daemon
from tunerd.errors import NotFoundError, TunerdError
from tunerd_proto.v1 import Problem

STATE, RUN_ID = ".tunerd", "train"
POINTER = ".tunerd-run"  # In an output whose state folder is elsewhere.
ADDRESS, START_LOCK, DATABASE = "address", "start.lock", "tunerd.db"


@dataclass(frozen=True)
class NamedRun:
    name: str  # The id or the folder, as the user gave it.
    handle: RunHandle
    can_advance: bool = True  # False for a folder in which `train` is not running.

    @property
    def stem(self) -> str:
        """The start of a default name for files about the run."""
        return Path(self.name).absolute().name


def point_to_state(output: Path, state_dir: Path, run_id: str) -> None:
    if (state_dir, run_id) == (output / STATE, RUN_ID):
        (output / POINTER).unlink(missing_ok=True)
    else:
        (output / POINTER).write_text(json.dumps({"state_dir": str(state_dir.resolve()), "run_id": run_id}))


@contextmanager
def training_daemon(state_dir: Path, metrics_listen: str, cache_size: int | None) -> Iterator[str]:
    """The private daemon of `train`. Its address is in the state folder, for the commands that read the run."""
    state_dir.mkdir(parents=True, exist_ok=True)
    with ExitStack() as daemon:
        with _sole_starter(state_dir):
            flags = [] if cache_size is None else [f"--cache-size={cache_size}"]
            address = daemon.enter_context(private_daemon(state_dir, metrics_listen, *flags, with_nodes=True))
            (state_dir / ADDRESS).write_text(f"{_identity(state_dir)} {address}")
        try:
            yield address
        finally:
            # The daemon owns the folder until it has saved the run. The folder is missing if it was moved meanwhile.
            with suppress(FileNotFoundError), _sole_starter(state_dir):
                (state_dir / ADDRESS).unlink(missing_ok=True)
                daemon.close()


@contextmanager
def opened_runs(client: Client, names: Sequence[str]) -> Iterator[list[NamedRun]]:
    """Each name is the id of a run on the client's daemon or else the output folder of `train`."""
    places = {name: place for name in names if (place := _place_of(client, name))}
    with ExitStack() as stack:
        state_dirs = sorted({state_dir for state_dir, _ in places.values()})  # So that all lock them in one order.
        daemons = {state_dir: stack.enter_context(_reading_daemon(state_dir)) for state_dir in state_dirs}

        def opened(name: str) -> NamedRun:
            if name not in places:
                return NamedRun(name, client.run(name))
            state_dir, run_id = places[name]
            daemon, is_training = daemons[state_dir]
            return NamedRun(os.path.normpath(name), daemon.run(run_id), is_training)

        yield list(map(opened, names))


def _place_of(client: Client, name: str) -> tuple[Path, str] | None:
    """The state folder and the run's id, if `name` means a folder."""
    is_path, state_dir, run_id = "/" in name or name.startswith("."), Path(name, STATE), RUN_ID
    with suppress(OSError, ValueError, KeyError, TypeError):
        pointer = json.loads(Path(name, POINTER).read_bytes())
        state_dir, run_id = Path(pointer["state_dir"]), str(pointer["run_id"])
    if name and (state_dir / DATABASE).is_file() and (state_dir / "runs" / run_id).is_dir():
        return (state_dir.resolve(), run_id) if is_path or not _has_run(client, name) else None
    if is_path:
        reason = f"{name} is not the output of `tunerd train`: there is no run in {state_dir}."
        fix = "Give the folder that was its --output, or the id of a run on a daemon."
        raise NotFoundError(problems=[Problem(code="RUN_NOT_FOUND", reason=reason, fix=fix)])
    return None


def _has_run(client: Client, run_id: str) -> bool:
    with suppress(TunerdError):
        return bool(client.run(run_id).status().id)
    return False


@contextmanager
def _reading_daemon(state_dir: Path) -> Iterator[tuple[Client, bool]]:
    """Also yields whether the daemon is that of a running `train`. Any other leaves the runs paused."""
    with ExitStack() as stack:
        starter = stack.enter_context(ExitStack())
        starter.enter_context(_sole_starter(state_dir))
        if address := _training_address(state_dir):
            starter.close()
        served = address or stack.enter_context(private_daemon(state_dir, pause_runs=True))
        yield stack.enter_context(Client(served, reconnect_seconds=0)), bool(address)


def _training_address(state_dir: Path) -> str:
    """A killed `train` leaves its address behind, and another user could then make a socket of that name."""
    with suppress(OSError, ValueError):
        identity, _, address = (state_dir / ADDRESS).read_text().partition(" ")
        socket = Path(address.removeprefix("unix:"))
        if identity == _identity(state_dir) and socket.stat().st_uid == os.geteuid() and accepts(str(socket)):
            return address
    return ""


def _identity(folder: Path) -> str:
    """Tells a folder from its copy, which has the same address in it."""
    return f"{folder.stat().st_dev}:{folder.stat().st_ino}"


@contextmanager
def _sole_starter(state_dir: Path) -> Iterator[None]:
    """Only one daemon can own a state folder, so `train` and the reading commands wait for each other here."""
    with (state_dir / START_LOCK).open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
