"""Imports libraries that have import side effects: printing, initializing CUDA or using the network."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def hidden(*modules: str) -> Iterator[None]:
    """Inside the block, any of `modules` that is not yet imported appears not to be installed."""
    absent: dict[str, Any] = {name: None for name in modules if name not in sys.modules}
    sys.modules.update(absent)
    try:
        yield
    finally:
        for name in absent:
            del sys.modules[name]


@contextmanager
def no_warnings() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def import_torchao() -> Any:
    with no_warnings():  # torchao warns about kernels for other hardware, which we never call.
        import torchao.optim
        import torchao.quantization
    warnings.filterwarnings("ignore", message="OptimState.* does not implement _stable_hash_for_caching")
    return torchao


def import_bitsandbytes() -> Any:
    with no_warnings(), hidden("kernels"):  # On some CPUs bitsandbytes would download a kernel from the Hub.
        import bitsandbytes
    return bitsandbytes
