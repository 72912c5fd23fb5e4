"""The handshake's second stage: real steps of a miniature model, on the real device, with the spec's choices.

Libraries can fail silently, so the probe also checks the gradients, the updates and the saved state.
"""

import copy
import json
from collections.abc import Iterable
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from tunerd_proto.v1 import LoraSpec, ModelSpec, OptimizerSpec, Problem, RunSpec
from tunerd_trainer.core.buckets import Shape
from tunerd_trainer.core.choices import OFFLOAD_BUFFERS, OPTIMIZERS
from tunerd_trainer.data.microbatches import Microbatch
from tunerd_trainer.engine.optimizers import build_optimizer
from tunerd_trainer.engine.passes import accumulate
from tunerd_trainer.engine.setup import set_up
from tunerd_trainer.engine.state import TrainState
from tunerd_trainer.engine.step import optimizer_step
from tunerd_trainer.hardware.placement import HOST, Placement
from tunerd_trainer.models.compilation import CompiledBlocks
from tunerd_trainer.models.family import DenoiserInput
from tunerd_trainer.models.modules import Modules
from tunerd_trainer.models.quantization import PackedLinear
from tunerd_trainer.models.weight_formats import PACKERS
from tunerd_trainer.problems import ProblemError, problem_from
from tunerd_trainer.run.checkpoints.snapshot import Snapshot, restore_optimizer, restore_weights, snapshot_of

WIDTH = 64  # Trained matrices are 64 x 64: enough for 8-bit optimizers to quantize, and one shape to compile.
GRADIENT_TOLERANCE = {torch.float32: 0.01, torch.float16: 0.03, torch.bfloat16: 0.1}  # fp32 allows for TF32.
PRODUCT_TOLERANCE = {"int8-w8a8": 0.03, "fp8-w8a8": 0.15}  # Added, for the rounding of inputs and gradients.
PLAIN_ADAMW = OptimizerSpec(name="adamw", betas=(0.9, 0.999))
MAX_QUANTIZATION_ERROR = 0.15


class Block(nn.Module):
    def __init__(self, bias: bool) -> None:
        super().__init__()
        self.to_q, self.to_v, self.to_out = (nn.Linear(WIDTH, WIDTH, bias) for _ in range(3))
        self.to_k = nn.Linear(WIDTH, WIDTH, bias=False)  # A key bias has no effect, so would get no gradient.

    def forward(self, tokens: Tensor) -> Tensor:
        normal = nn.functional.layer_norm(tokens, (WIDTH,))
        attended = nn.functional.scaled_dot_product_attention(self.to_q(normal), self.to_k(normal), self.to_v(normal))
        change: Tensor = self.to_out(attended)
        return tokens + change


class Miniature(nn.Module):
    def __init__(self, bias: bool) -> None:
        super().__init__()
        self.transformer_blocks: Any = nn.ModuleList(Block(bias) for _ in range(OFFLOAD_BUFFERS + 1))

    def forward(self, tokens: Tensor) -> Tensor:
        for block in self.transformer_blocks:
            tokens = block(tokens)
        return tokens


def probe(given: RunSpec, placement: Placement) -> None:
    facts = OPTIMIZERS[given.optimizer.name]
    spec = RunSpec(
        model=ModelSpec(quantization=given.model.quantization, offload=given.model.offload),
        compile=given.compile,
        # For the device, a ControlNet is like a LoRA: trained weights beside frozen ones.
        method="lora" if given.method == "controlnet" else given.method,
        lora=LoraSpec(rank=WIDTH, alpha=WIDTH, factor=1, targets=["to_q", "to_v"]),
        optimizer=OptimizerSpec(
            name=given.optimizer.name, learning_rate=max(1e-3, facts.adapter_rate), betas=facts.betas, max_grad_norm=1
        ),
    )
    try:
        torch.manual_seed(0)
        base = Miniature(bias=given.method == "bitfit").requires_grad_(False)
        for name in {given.model.quantization, given.model.text_quantization} & PACKERS.keys():
            _check_quantization(name, base.transformer_blocks[0].to_q.weight.to(placement.device, placement.compute))
        _check_training(base, spec, placement)
        if placement.trained == torch.bfloat16:
            _check_small_updates(spec.optimizer, placement)
    except Exception as error:
        choices = f"{given.precision}, quantization {given.model.quantization} and {given.optimizer.name}"
        choices += ", compiled" if given.compile == "always" else ""
        what_failed = f"A miniature model cannot train on {placement.device} with {choices}"
        problem = problem_from(error, "PROBE_FAILED", what_failed)
        problem.fix = "Change one of these settings, or fix the daemon's libraries and drivers."
        raise ProblemError([problem]) from error


def _check_quantization(name: str, weight: Tensor) -> None:
    error = _relative_error([_dequantized(name, weight)], [weight])
    _require(error < MAX_QUANTIZATION_ERROR, f"{name} quantizes weights with an error of {error:.0%}")


def _dequantized(quantization: str, weight: Tensor) -> Tensor:
    if quantization not in PACKERS:
        return weight
    packed = PACKERS[quantization](weight)
    return packed.unpack(**packed.buffers).to(weight.dtype).view(weight.shape)


def _state(base: nn.Module, spec: RunSpec, placement: Placement) -> TrainState:
    modules = set_up(lambda part, dtype, device: copy.deepcopy(base).to(device, dtype), spec, placement, None)
    if spec.compile == "always":
        CompiledBlocks(modules.denoiser.transformer_blocks)
    return TrainState(modules, _denoise, spec, placement)


def _check_training(base: nn.Module, spec: RunSpec, placement: Placement) -> None:
    tokens, targets = torch.randn(2, 2, 1, 16, WIDTH)
    inputs = DenoiserInput(tokens, torch.zeros(2), {}, torch.zeros(2, 6), {})
    batch = [Microbatch(Shape(WIDTH, 16), inputs, targets, torch.ones(2))]
    state = _state(base, spec, placement)
    before = snapshot_of(state).copied().weights
    for _ in range(3):
        _require(not optimizer_step(state, batch, spec.optimizer.learning_rate).skipped, "its gradient is not finite")
    saved = snapshot_of(state).copied()
    _require(_relative_error(before.values(), saved.weights.values()) > 0, "its weights do not move")

    accumulate(state.modules, _denoise, batch, placement, state.scaler)
    gradients = [gradient / state.scaler.get_scale() for gradient in _gradients(state)]
    error = _relative_error(gradients, _reference_gradients(base, spec, state, batch))
    tolerance = GRADIENT_TOLERANCE[placement.compute] + PRODUCT_TOLERANCE.get(spec.model.quantization, 0)
    _require(error < tolerance, f"its gradients differ by {error:.0%} from those in fp32")

    resumed = _state(base, spec, placement)
    saved = _round_trip(saved)
    restore_weights(resumed.weights, saved.weights.__getitem__)
    restore_optimizer(resumed, saved.values, saved.optimizer_tensors.__getitem__)
    for each in (state, resumed):
        for weight, gradient in zip(each.parameters.values(), gradients, strict=True):
            weight.grad = gradient.clone()
        torch.manual_seed(0)
        each.optimizer.step()
    error = _relative_error(resumed.parameters.values(), state.parameters.values())
    _require(error == 0, "its state does not survive a checkpoint")


def _reference_gradients(base: nn.Module, spec: RunSpec, state: TrainState, batch: list[Microbatch]) -> list[Tensor]:
    """The gradients of plain fp32 layers on the CPU, loaded with the state's dequantized weights."""
    exact = Placement(HOST, torch.float32, torch.float32)
    reference = _state(base, RunSpec(method=spec.method, lora=spec.lora, optimizer=PLAIN_ADAMW), exact)
    frozen, placement = reference.modules.state_dict(), state.placement
    names = [f"{name}.weight" for name, layer in state.modules.named_modules() if isinstance(layer, PackedLinear)]
    packed = {
        name: _dequantized(spec.model.quantization, frozen[name].to(placement.device, placement.compute))
        for name in names
    }
    restore_weights(frozen, (state.modules.state_dict() | packed).__getitem__)
    accumulate(reference.modules, _denoise, batch, exact)
    return _gradients(reference)


def _gradients(state: TrainState) -> list[Tensor]:
    gradients = [weight.grad for weight in state.parameters.values() if weight.grad is not None]
    _require(len(gradients) == len(state.parameters), "some of its weights get no gradient")
    return gradients


def _check_small_updates(spec: OptimizerSpec, placement: Placement) -> None:
    """Each update is too small to change a bf16 weight near 1, but the optimizer must accumulate them."""
    weight = nn.Parameter(torch.ones(WIDTH, WIDTH, dtype=placement.trained, device=placement.device))
    optimizer, steps = build_optimizer(spec, [weight]), 40
    for _ in range(steps):
        weight.grad = torch.ones_like(weight)
        optimizer.step()
    moved = 1 - weight.float().mean().item()
    _require(moved > steps * spec.learning_rate / 2, "small updates to its bf16 weights are lost")


def _denoise(modules: Modules, inputs: DenoiserInput) -> Tensor:
    prediction: Tensor = modules.denoiser(inputs.latents)
    return prediction


def _round_trip(snapshot: Snapshot) -> Snapshot:
    files = (safetensors.torch.save(each) for each in (snapshot.weights, snapshot.optimizer_tensors))
    weights, tensors = map(safetensors.torch.load, files)
    return Snapshot(weights, tensors, json.loads(json.dumps(snapshot.values)))


def _relative_error(ours: Iterable[Tensor], theirs: Iterable[Tensor]) -> float:
    first, second = (torch.cat([each.detach().cpu().float().flatten() for each in side]) for side in (ours, theirs))
    return float((first - second).norm() / second.norm())


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise ProblemError([Problem(reason=f"{otherwise}.")])
