"""Compiles a denoiser's transformer blocks. Blocks that are alike share a graph, and a graph takes every image size."""

import importlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch._dynamo import config as dynamo_config
from torch._dynamo.exc import FailOnRecompileLimitHit
from torch._functorch import config as autograd_config
from torch._inductor import config as inductor_config

from tunerd_proto.v1 import Problem
from tunerd_trainer.core.files import is_disk_full
from tunerd_trainer.hardware.machine import is_out_of_memory
from tunerd_trainer.problems import ProblemError

shapes_config: Any = importlib.import_module("torch.fx.experimental._config")

MAX_GRAPHS = 32  # For one class of block: its few variants, each for one sample and for several.


def compile_blocks(blocks: Iterable[nn.Module], on_failure: Callable[[Problem], None] | None = None) -> None:
    """Each is compiled at its first call. If that fails, it raises; or it tells `on_failure`, and compiles no more."""
    has_failed = False
    inductor_config.compile_threads = min(8, torch.get_num_threads())  # It would count all the host's cores.

    def compiled(forward: Callable[..., Any]) -> Callable[..., Any]:
        fast = torch.compile(forward, dynamic=True, fullgraph=True)
        # The graphs that exist stay in use, since a recomputation must take the path that its forward pass took.
        as_it_is = torch._dynamo.run(forward)

        def call(*inputs: Any, **named: Any) -> Any:
            nonlocal has_failed
            try:
                with (
                    dynamo_config.patch(recompile_limit=MAX_GRAPHS),
                    shapes_config.patch(use_duck_shape=False),  # Sizes that are equal now need not be so later.
                    # Compile the backward pass now, while a failure has a way back.
                    autograd_config.patch(force_non_lazy_backward_lowering=True, backward_pass_autocast="off"),
                ):
                    return (as_it_is if has_failed else fast)(*inputs, **named)
            except (RuntimeError, AssertionError, FailOnRecompileLimitHit) as error:  # The compiler's, or its code's.
                if is_out_of_memory(error) or is_disk_full(error):
                    raise
                cause = " ".join(str(error).strip().partition("\n\n")[0].split())[:500]
            if not has_failed:
                problem = Problem(code="COMPILE_FAILED", field="compile", reason=f"A block cannot be compiled: {cause}")
                problem.fix = "The run goes on uncompiled." if on_failure else "Use --set compile=never."
                if not on_failure:
                    raise ProblemError([problem])
                has_failed = True
                on_failure(problem)
            return forward(*inputs, **named)

        return call

    for block in blocks:
        block.forward = compiled(block.forward)
