"""Compiles a denoiser's transformer blocks. Identical blocks share one graph, which handles every image size."""

import importlib
from collections.abc import Callable, Iterable
from functools import partial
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
from tunerd_trainer.models.quantization import PackedLinear
from tunerd_trainer.problems import ProblemError

shapes_config: Any = importlib.import_module("torch.fx.experimental._config")

MAX_GRAPHS = 32  # Per block class: a few variants, each compiled for one sample and for several.

Forward = Callable[..., Any]


class CompiledBlocks:
    """Each block is compiled at its first call. A failure raises, or is passed to `on_failure` and ends compiling."""

    def __init__(self, blocks: Iterable[nn.Module], on_failure: Callable[[Problem], None] | None = None) -> None:
        self._on_failure, self._has_failed = on_failure, False
        self._eager = {block: block.forward for block in blocks}
        inductor_config.compile_threads = min(8, torch.get_num_threads())  # Its default counts all host cores.
        for block, eager in self._eager.items():
            # After a failure, existing graphs stay in use: a recomputation must take the same path as its forward pass.
            paths = (torch.compile(eager, dynamic=True, fullgraph=True), torch._dynamo.run(eager), eager)
            block.forward = partial(self._call, *paths, _unpacks_weights(block))

    def give_up(self, error: BaseException, *, can_continue: bool) -> None:
        """After a failure in the backward pass, drops the existing graphs too. The step must be redone."""
        self._on_failure = self._on_failure if can_continue else None
        self._report(_summary(error))
        for block, eager in self._eager.items():
            block.forward = eager

    def _call(
        self, compiling: Forward, existing_graphs: Forward, eager: Forward, unpacks: bool, *inputs: Any, **options: Any
    ) -> Any:
        try:
            with (
                # By default, a block with hooks, such as an assistant LoRA's, would reuse the graph of one without.
                dynamo_config.patch(recompile_limit=MAX_GRAPHS, skip_nnmodule_hook_guards=False),
                shapes_config.patch(use_duck_shape=False),  # Sizes that are equal now need not be so later.
                # Compile the backward pass now, so that its failure costs no step.
                autograd_config.patch(force_non_lazy_backward_lowering=True, backward_pass_autocast="off"),
                # Merging common subexpressions would unpack each weight once, and keep it for the backward pass.
                autograd_config.patch(cse=not unpacks),
            ):
                return (existing_graphs if self._has_failed else compiling)(*inputs, **options)
        except (RuntimeError, AssertionError, FailOnRecompileLimitHit) as error:  # In compiling, or in a kernel.
            if is_out_of_memory(error) or is_disk_full(error):
                raise
            cause = _summary(error)
        self._report(cause)
        return eager(*inputs, **options)

    def _report(self, cause: str) -> None:
        problem = Problem(code="COMPILE_FAILED", field="compile", reason=f"A block cannot be compiled: {cause}")
        problem.fix = "The run continues uncompiled." if self._on_failure else "Use --set compile=never."
        if not self._on_failure:
            raise ProblemError([problem])
        if not self._has_failed:
            self._on_failure(problem)
        self._has_failed = True


def _unpacks_weights(block: nn.Module) -> bool:
    return any(isinstance(layer, PackedLinear) and not layer.products for layer in block.modules())


def _summary(error: BaseException) -> str:
    return " ".join(str(error).strip().partition("\n\n")[0].split())[:500]
