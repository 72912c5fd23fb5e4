"""Does it train, and keep its promises? All on tiny models."""

import os
import resource
import time
from contextlib import ExitStack, closing
from functools import partial

import psutil
import torch
from safetensors.torch import load_file
from torch._dynamo.utils import counters

from benchmarks import grid
from benchmarks.gpu.runner import SkippedError
from tests.support import models
from tests.support.daemon import Daemon
from tests.support.data import write_images
from tests.support.steps import prepare_run
from tests.support.videos import write_videos
from tunerd_proto.v1.run_pb2 import RUN_STATE_RUNNING
from tunerd_trainer.core.choices import OPTIMIZERS, QUANTIZATIONS
from tunerd_trainer.handshake.memory_sizes import peak_of
from tunerd_trainer.library import check, train
from tunerd_trainer.spec.values import CHOICES

LACKS = {"LIBRARY_MISSING", "COMPILER_MISSING", "NO_BF16", "NO_FP8", "NO_INT8"}
PACKED_AND_COMPILED = ("int8-w8a8", "fp8-quanto")
CLIP_CASES = ("wan2.2-i2v both", "wan2.2 low-noise")
PLAIN = grid.Cell("flux", "bf16", "none", "adamw", "lora")


def cases(device, folder):
    """Those that compile come last, since they take longest."""
    pure = {"pure-bf16": "adamw-bf16"}
    cells = {
        f"precision {name}": {"precision": name, "optimizer": pure.get(name, "adamw")} for name in CHOICES["precision"]
    }
    cells |= {f"quantization {name}": {"quantization": name} for name in QUANTIZATIONS}
    cells |= {f"method {name}": {"family": "sdxl", "method": name} for name in CHOICES["method"]}
    cells |= {f"family {name}": {"family": name} for name in models.FAMILIES if name not in ("flux", "sdxl")}
    cells |= {f"optimizer {name}": {"optimizer": name} for name in OPTIMIZERS if name != "adamw"}
    scenarios = {"offloaded": offloaded, "out of memory": out_of_memory, "kill and resume": killed, "swap": swapped}
    found = {name: partial(one_cell, PLAIN._replace(**changes)) for name, changes in cells.items()} | scenarios
    found |= {f"recipes, {family}": partial(recipes, family) for family in ("sdxl", "flux")}
    found |= {f"clips, {name}": partial(clips, *name.split()) for name in CLIP_CASES}
    found["compiled"] = compiled
    found |= {f"compiled, offloaded, {name}": partial(compiled_and_packed, name) for name in PACKED_AND_COMPILED}
    in_order = sorted(found, key=lambda name: "bit-torchao" in name)
    return {name: partial(found[name], device, folder) for name in in_order}


def spec_of(cell, device, folder):
    model = models.build(cell.family, folder / "model")
    return grid.spec_of(cell, model, write_images(folder / "images"), device)


def weights_after(spec, folder, on_event=None):
    train(spec, folder, cache=folder.parent / "cache", on_event=on_event)
    return weights_in(folder, spec.steps)


def weights_in(folder, step):
    tensors = load_file(folder / "checkpoints" / f"step-{step:06d}" / "weights.safetensors")
    return torch.cat([tensor.flatten() for tensor in tensors.values()])


def one_cell(cell, device, folder):
    require_ok(grid.run_cell(spec_of(cell, device, folder), folder / "run", folder / "cache"))


def recipes(family, device, folder):
    """Text adapters, varied tags, masks, and generated class images that hold the model to its base."""
    spec = spec_of(PLAIN._replace(family=family), device, folder)
    (dataset,), spec.lora.text_encoders = spec.datasets, True
    dataset.masks, dataset.shuffle_tags, dataset.caption = dataset.path, True, "a, red, fox"
    spec.datasets.add(generate=2, caption="a fox", prior_preservation=1, prior_target="base")
    require_ok(grid.run_cell(spec, folder / "run", folder / "cache"))


def clips(family, experts, device, folder):
    """Videos among the stills, with a VAE that works in tiles."""
    spec = grid.spec_of(PLAIN._replace(family="wan"), models.build(family, folder / "model"), folder / "images", device)
    spec.model.experts, spec.model.vae_tiling, spec.datasets[0].frames = experts, "always", 9
    spec.datasets[0].resolution = "272x16"
    write_images(write_videos(folder / "images"))
    require_ok(grid.run_cell(spec, folder / "run", folder / "cache"))


def require_ok(outcome):
    if (codes := set(outcome.split())) <= LACKS:
        raise SkippedError(f"refused with {' and '.join(codes)}")
    assert outcome == "ok", f"it was refused with {outcome}"


def compiled(device, folder):
    spec, losses = spec_of(PLAIN._replace(precision="fp32"), device, folder), {"never": [], "always": []}
    spec.batch_size, spec.tf32, spec.compile = 1, False, "always"
    counters.clear()
    require_ok(grid.run_cell(spec, folder / "run", folder / "cache"))
    graphs = counters["stats"]["unique_graphs"]
    for spec.compile, seen in losses.items():
        weights_after(spec, folder / spec.compile, lambda event, seen=seen: seen.append(event.step_done.loss))
    ours, eager = (torch.tensor(list(filter(None, losses[mode]))) for mode in ("always", "never"))
    error = ((ours - eager).norm() / eager.norm()).item()
    assert graphs, "nothing was compiled"
    assert error < 1e-3, f"its losses are {error:.1e} from the uncompiled run's"
    return {"graphs": graphs, "error of the losses": float(f"{error:.1e}")}


def offloaded(device, folder):
    spec = spec_of(PLAIN, device, folder)
    expected = weights_after(spec, folder / "plain")
    assert torch.equal(weights_when_offloaded(spec, folder / "run"), expected), "offloading changed the weights"


def weights_when_offloaded(spec, folder):
    prepared = prepare_run(spec, folder, cache=folder.parent / "cache")
    prepared.spec.model.offload = True  # Past the handshake, which would offload no block of so small a model.
    prepared.train()
    return weights_in(folder, spec.steps)


def compiled_and_packed(quantization, device, folder):
    spec = spec_of(PLAIN._replace(quantization=quantization), device, folder)
    spec.batch_size, spec.compile, spec.gradient_checkpointing = 1, "always", "1"
    expected = weights_after(spec, folder / "resident")
    assert torch.equal(weights_when_offloaded(spec, folder / "run"), expected), "offloading changed the weights"


def out_of_memory(device, folder):
    """Once the model is loaded, most of the memory that its batch needs is taken away."""
    spec, sizes = spec_of(PLAIN._replace(precision="fp32"), device, folder), []
    spec.datasets[0].resolution, spec.batch_size, spec.microbatch_size = "256x256", 32, 32
    spec.steps = 1  # A later step could halve the microbatch again, and then no plain run would be its twin.
    spec.ClearField("validation")
    weights_after(spec, folder / "whole")  # It also loads the kernels, which take memory of their own.
    room = int(0.4 * peak_of(check(spec, folder / "cache").estimate))
    with ExitStack() as squeezed:

        def on_event(event):
            if event.state == RUN_STATE_RUNNING:
                leave_only(room, device, squeezed)
            sizes.extend([event.memory_relief.microbatch_size] if event.HasField("memory_relief") else [])

        recovered = weights_after(spec, folder / "run", on_event)
    assert sizes, "it never ran out of memory"
    spec.microbatch_size = sizes[-1]
    assert torch.equal(recovered, weights_after(spec, folder / "twin")), "it ended on other bits than its twin"
    return {"microbatch": f"32 -> {' -> '.join(map(str, sizes))}"}


def leave_only(room, device, until):
    if device == "cuda":
        torch.cuda.empty_cache()
        ballast = [torch.empty(torch.cuda.mem_get_info()[0] - room, dtype=torch.uint8, device=device)]
        until.callback(ballast.clear)
    else:
        before = resource.getrlimit(resource.RLIMIT_DATA)
        until.callback(resource.setrlimit, resource.RLIMIT_DATA, before)
        resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + room, before[1]))


def daemon_with_one_card(folder):
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    return closing(Daemon(folder, env={"CUDA_VISIBLE_DEVICES": first}))


def killed(device, folder):
    spec = spec_of(PLAIN, device, folder)
    spec.steps, spec.checkpoint.every = 150, 10
    with daemon_with_one_card(folder) as daemon:
        run = daemon.client.start(spec)
        run.wait(step=15)
        (worker,) = daemon.jobs("train")
        was_forked = "--job" not in worker.cmdline()
        worker.kill()
        resumed = daemon.weights(run)
        assert run.status().attempt == 2, "the worker was not started again"
        assert resumed == daemon.weights(daemon.client.start(spec)), "it ended on other bits than its twin"
    assert was_forked, "the job had to start a new interpreter"


def swapped(device, folder):
    """With the defaults, so not deterministic."""
    spec = spec_of(PLAIN, device, folder)
    spec.steps, spec.deterministic, spec.compile, spec.checkpoint.every = 10**6, False, "never", 0
    with daemon_with_one_card(folder) as daemon:
        run = daemon.client.start(spec)
        run.wait(step=2)
        started = time.monotonic()
        step = run.swap([{"path": write_images(folder / "others", seed=1)}]).wait().step
        seconds = time.monotonic() - started
        assert len(run.validate(["a new prompt"]).images) == 1
        status = run.wait(step=step + 2)
        run.cancel()
        warnings = [event.message for event in run.watch() if event.HasField("warning")]
    assert (status.dataset_revision, warnings) == (2, []), warnings
    assert status.attempt == 1, "the run had to lend its device"
    return {"seconds to swap": round(seconds, 1)}
