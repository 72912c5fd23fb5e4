"""The same step with diffusers, PEFT and torchao alone, on tensors that are already on the device."""

import multiprocessing
import resource
import time

import diffusers.training_utils
import peft
import torch

from benchmarks.speed.cases import RANK, RATE, TARGETS


class BareLoop:
    """In a process of its own, which sleeps between its turns."""

    def __init__(self, case, *, compiled=False, int8=False):
        context = multiprocessing.get_context("spawn")
        self._pipe, other_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(other_end, case, compiled, int8))
        self._process.start()
        other_end.close()
        self.turn()  # It compiles, if it is to.

    def turn(self):
        self._pipe.send(None)
        seconds, self.memory = self._pipe.recv()
        return seconds

    def close(self):
        self._process.kill()
        self._process.join()


def _serve(pipe, case, compiled, int8):
    step = _step_of(_pipeline(case), case, compiled, int8)  # The encoders are freed here.
    if case.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    while True:
        pipe.recv()
        started = time.perf_counter()
        for _ in range(case.steps):
            step()
        seconds = (time.perf_counter() - started) / case.steps
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        pipe.send((seconds, torch.cuda.max_memory_allocated() if case.device == "cuda" else resident))


def _use_torchaos_int8(denoiser):
    from torchao.prototype.quantized_training import Int8MixedPrecisionTrainingConfig, int8_mixed_precision
    from torchao.quantization import quantize_

    def is_frozen_in_a_block(layer, name):
        return isinstance(layer, torch.nn.Linear) and "blocks." in name and not layer.weight.requires_grad

    quantize_(denoiser, Int8MixedPrecisionTrainingConfig(module_swap=True), is_frozen_in_a_block)
    # torchao flattens inputs and gradients with `view`, which fails on the slices that joint attention makes.
    product = int8_mixed_precision._dynamic_int8_mm
    int8_mixed_precision._dynamic_int8_mm = lambda rows, weight: product(rows.contiguous(), weight)


def _pipeline(case):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(case.folder / "model", dtype=case.dtype).to(case.device)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def _text_length(case):
    return {"max_sequence_length": case.text_tokens} if case.text_tokens else {}


def _step_of(pipeline, case, compiled=False, int8=False):
    """The denoiser's arguments are those that the stock pipeline gives it."""
    denoiser, calls = getattr(pipeline, "transformer", None) or pipeline.unet, []
    hook = denoiser.register_forward_pre_hook(lambda module, *call: calls.append(call), with_kwargs=True)
    size = {"height": case.side, "width": case.side, **_text_length(case)}
    pipeline(["a fox"] * case.batch_size, num_inference_steps=2, guidance_scale=1, output_type="latent", **size)
    hook.remove()
    arguments, named = calls[0]
    with torch.no_grad():
        target = torch.randn_like(denoiser(*arguments, **named)[0], dtype=torch.float32)
    denoiser.requires_grad_(False).add_adapter(peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules=list(TARGETS)))
    diffusers.training_utils.cast_training_params(denoiser.train())
    if int8:
        _use_torchaos_int8(denoiser)
    for name, blocks in denoiser.named_modules() if compiled else ():
        for block in blocks if name.endswith("transformer_blocks") else ():
            block.compile()
    weights = [weight for weight in denoiser.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, RATE, fused=True)

    def step():
        with torch.autocast(case.device, torch.bfloat16, enabled=case.dtype == torch.bfloat16):
            prediction = denoiser(*arguments, **named)[0]
        (loss := torch.nn.functional.mse_loss(prediction.float(), target)).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    return step
