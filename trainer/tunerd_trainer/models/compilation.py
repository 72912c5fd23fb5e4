"""Compiles a denoiser's transformer blocks. Identical blocks share one graph, which handles every image size."""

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

MAX_GRAPHS = 32  # Per block class: a few variants, each compiled for one sample and for several.


def compile_blocks(blocks: Iterable[nn.Module], on_failure: Callable[[Problem], None] | None = None) -> None:
    """Compiles each block at its first call. A failure raises, or is passed to `on_failure` and ends compiling."""
    has_failed = False
    inductor_config.compile_threads = min(8, torch.get_num_threads())  # Its default counts all host cores.

    def compiled(forward: Callable[..., Any]) -> Callable[..., Any]:
        compiling = torch.compile(forward, dynamic=True, fullgraph=True)
        # After a failure, existing graphs stay in use: a recomputation must take the same path as its forward pass.
        existing_graphs = torch._dynamo.run(forward)

        def call(*inputs: Any, **options: Any) -> Any:
            nonlocal has_failed
            try:
                with (
                    # By default, a block with hooks, such as an assistant LoRA's, would reuse the graph of one without.
                    dynamo_config.patch(recompile_limit=MAX_GRAPHS, skip_nnmodule_hook_guards=False),
                    shapes_config.patch(use_duck_shape=False),  # Sizes that are equal now need not be so later.
                    # Compile the backward pass now, while a failure can still fall back to eager mode.
                    autograd_config.patch(force_non_lazy_backward_lowering=True, backward_pass_autocast="off"),
                ):
                    return (existing_graphs if has_failed else compiling)(*inputs, **options)
            except (RuntimeError, AssertionError, FailOnRecompileLimitHit) as error:  # In compiling, or in a kernel.
                if is_out_of_memory(error) or is_disk_full(error):
                    raise
                cause = " ".join(str(error).strip().partition("\n\n")[0].split())[:500]
            if not has_failed:
                problem = Problem(code="COMPILE_FAILED", field="compile", reason=f"A block cannot be compiled: {cause}")
                problem.fix = "The run continues uncompiled." if on_failure else "Use --set compile=never."
                if not on_failure:
                    raise ProblemError([problem])
                has_failed = True
                on_failure(problem)
            return forward(*inputs, **options)

        return call

    for block in blocks:
        block.forward = compiled(block.forward)
