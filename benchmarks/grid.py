"""Runs every precision x quantization x optimizer x method on this machine, on tiny models.

    python -m benchmarks.grid [--device cuda] [--families sd3 flux sdxl] [--pairwise]

An accepted cell must train, validate, checkpoint, and resume to the bits of an unbroken run. A refused cell is forced
past the rules, and must then really fail.
"""

import argparse
import itertools
import random
import shutil
import sys
import tempfile
import time
from collections import Counter, namedtuple
from pathlib import Path

import diffusers
import transformers
from google.protobuf.json_format import ParseDict

from tests.support import models
from tests.support.data import write_images
from tunerd_proto.v1.spec_pb2 import RunSpec
from tunerd_trainer.core.choices import ADAPTERS
from tunerd_trainer.handshake.probe import probe
from tunerd_trainer.hardware.machine import describe_machine
from tunerd_trainer.hardware.placement import Placement
from tunerd_trainer.library import check, train
from tunerd_trainer.models.families import FAMILIES
from tunerd_trainer.problems import ProblemError
from tunerd_trainer.spec.defaults import device_for, with_defaults
from tunerd_trainer.spec.rules import rule_problems
from tunerd_trainer.spec.values import CHOICES

AXES = ("precision", "model.quantization", "optimizer.name", "method")
STEPS = 4
Cell = namedtuple("Cell", "family precision quantization optimizer method")


def all_cells(families):
    cells = itertools.starmap(Cell, itertools.product(families, *(CHOICES[axis] for axis in AXES)))
    cells = (cell for cell in cells if cell.method != "bitfit" or cell.family not in models.WITHOUT_BIASES)
    return [cell for cell in cells if cell.method != "controlnet" or FAMILIES[cell.family].controlnet_pipeline]


def pairwise(cells, seed=0):
    """A small set of cells in which every pair of values, of any two axes, occurs."""
    shuffled, chosen = random.Random(seed).sample(cells, len(cells)), []
    pairs = {cell: set(itertools.combinations(enumerate(cell), 2)) for cell in shuffled}
    missing = set().union(*pairs.values())
    while missing:
        chosen.append(max(pairs, key=lambda cell: len(pairs[cell] & missing)))
        missing -= pairs[chosen[-1]]
    return chosen


def sample(families, device):
    """Every pair among the cells that the rules accept, so that each pair really trains, and then among the others."""
    machine, refused = describe_machine(), {False: [], True: []}
    for cell in all_cells(families):
        spec = with_defaults(spec_of(cell, "", "", device), machine, None)
        refused[any(rule_problems(spec, device_for(spec, machine), machine))].append(cell)
    return pairwise(refused[False]) + pairwise(refused[True])


def spec_of(cell, model, images, device):
    family, precision, quantization, optimizer, method = cell
    text_quantization = quantization if quantization in CHOICES["model.text_quantization"] else "none"
    values = {
        "model": {"path": str(model), "quantization": quantization, "text_quantization": text_quantization},
        "method": method,
        "device": device,
        "precision": precision,
        "deterministic": device != "cpu",
        "steps": STEPS,
        "batch_size": 2,
        "optimizer": {"name": optimizer, "learning_rate": 1 if optimizer == "prodigy" else 1e-3},
        "datasets": [{"path": str(images), "resolution": "32"}],
        "validation": {"prompts": ["a red fox"], "inference_steps": 2},
        "checkpoint": {"every": STEPS // 2},
    }
    if not FAMILIES[family].takes_text:
        del values["model"]["text_quantization"], values["validation"]["prompts"]
    if models.text_tokens(family):
        values["model"]["max_text_tokens"] = models.text_tokens(family)
    if method == "controlnet":  # Any images will do.
        values["datasets"][0]["conditioning"] = str(images)
    if method in ADAPTERS:  # 64 x 64 weights are large enough for the 8-bit optimizers to quantize their state.
        values["lora"] = {"rank": 64}
    return models.with_own_references(ParseDict(values, RunSpec()), family)


def run_cell(spec, folder, cache):
    """Returns "ok", or the codes of the refusal. Raises if a cell does not keep its promise."""
    try:
        check(spec, cache)
    except ProblemError as error:
        require_true_refusal(spec, error)
        return " ".join(sorted(problem.code for problem in error.problems))
    events = []
    train(spec, folder, cache=cache, on_event=events.append)
    halfway, end = (folder / "checkpoints" / f"step-{step:06d}" for step in (STEPS // 2, STEPS))
    unbroken = state_in(end)
    assert unbroken["weights.safetensors"] != state_in(halfway)["weights.safetensors"], "the weights did not move"
    shutil.rmtree(end)
    train(spec, folder, cache=cache, on_event=events.append)
    assert state_in(end) == unbroken, "the resumed run ended on other bits"
    assert not [event for event in events if event.HasField("warning") or event.step_done.skipped]
    assert [event.step for event in events if event.HasField("step_done")] == [1, 2, 3, 4, 3, 4]
    assert [event.validation.step for event in events if event.HasField("validation")] == [0, STEPS, STEPS]
    return "ok"


def require_true_refusal(spec, refusal):
    assert all(problem.code != "PROBE_FAILED" for problem in refusal.problems), f"no rule foresaw it: {refusal}"
    if any(problem.code not in ("FULL_NEEDS_UNQUANTIZED", "BF16_WEIGHTS_FREEZE") for problem in refusal.problems):
        return  # What the machine lacks cannot be tried on it.
    try:
        probe(spec, Placement.of(spec, spec.device))
    except ProblemError:
        return
    raise AssertionError(f"it works when forced, though refused with: {refusal}")


def state_in(checkpoint):
    return {path.name: path.read_bytes() for path in checkpoint.glob("*.safetensors")}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--families", nargs="+", default=["sd3"], choices=models.FAMILIES)
    parser.add_argument("--pairwise", action="store_true", help="only a sample that holds every pair of values")
    arguments = parser.parse_args()
    for library in (diffusers.utils.logging, transformers.logging):
        library.disable_progress_bar()
    cells = sample(arguments.families, arguments.device) if arguments.pairwise else all_cells(arguments.families)
    outcomes = Counter()
    with tempfile.TemporaryDirectory() as work:
        work = Path(work)
        images = write_images(work / "images")
        folders = {family: models.build(family, work / family) for family in arguments.families}
        for cell in cells:
            started = time.perf_counter()
            try:
                outcome, why = (
                    run_cell(
                        spec_of(cell, folders[cell.family], images, arguments.device), work / "run", work / "cache"
                    ),
                    "",
                )
            except Exception as error:
                outcome, why = "BROKEN", f"{type(error).__name__}: {error}"
            shutil.rmtree(work / "run", ignore_errors=True)
            outcomes[outcome] += 1
            print(*cell, outcome, f"{time.perf_counter() - started:.1f} s", why, sep="  ", flush=True)
    print(*(f"{count:4d}  {outcome}" for outcome, count in outcomes.most_common()), sep="\n")
    return "BROKEN" in outcomes


if __name__ == "__main__":
    sys.exit(main())
