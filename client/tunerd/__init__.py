"""The client of the tunerd daemon.

with tunerd.Client() as client:
    run = client.start("spec.yaml")
    run.wait()
    run.download("out")
"""

from tunerd.client.client import Client
from tunerd.client.credentials import Credentials
from tunerd.client.handles import OperationHandle, RunHandle
from tunerd.errors import (
    FailedError,
    GateError,
    NotFoundError,
    RefusedError,
    TimedOutError,
    TunerdError,
    UnreachableError,
)
from tunerd.spec.loading import load_spec

__all__ = [
    "Client",
    "Credentials",
    "FailedError",
    "GateError",
    "NotFoundError",
    "OperationHandle",
    "RefusedError",
    "RunHandle",
    "TimedOutError",
    "TunerdError",
    "UnreachableError",
    "load_spec",
]
