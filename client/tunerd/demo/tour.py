"""The demo's script. Each command that it prints is the one that it runs, against a real daemon."""

import contextlib
import os
import shlex
import shutil
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import click

from tunerd.demo.sheet import draw_sheet
from tunerd.errors import FailedError, RefusedError
from tunerd.private_daemon import private_daemon, server_command

MARKER = ".tunerd-demo"
LEFT_BY_THE_DEMO = ("state", "model", "white-digits", "orange-digits", "digits-model", "orange-lora", "images")
DIGITS = "zero, one, two, three, four, five, six, seven, eight, nine"
SWAP_STEP, LORA_STEPS = 100, 400

SPECS = {
    "base.yaml": f"""\
model: {{path: model, max_text_tokens: 4}}
method: full
steps: 1200
batch_size: 32
caption_dropout: 0.1
optimizer: {{learning_rate: 1e-3, schedule: cosine, warmup_steps: 20}}
datasets:
  - {{path: white-digits}}
validation:
  prompts: [{DIGITS},
            {DIGITS}]
  every: 0
  inference_steps: 10
  guidance: 2
checkpoint: {{every: 0}}
""",
    "lora.yaml": f"""\
model: {{path: digits-model, max_text_tokens: 4}}
method: lora
lora: {{rank: 8, targets: [to_q, to_k, to_v, to_out.0, net.2, proj_out]}}
steps: {LORA_STEPS}
batch_size: 16
caption_dropout: 0.1
optimizer: {{learning_rate: 2e-3}}
datasets:
  - {{path: white-digits}}
validation:
  prompts: [{DIGITS},
            {DIGITS}]
  every: {SWAP_STEP}
  inference_steps: 10
  guidance: 2
checkpoint: {{every: 0}}
""",
    "orange.yaml": """\
datasets:
  - {path: orange-digits}
""",
}


def run_tour(output: Path, run_command: Callable[[list[str]], object]) -> None:
    def tunerd(line: str) -> None:
        click.secho(f"$ tunerd {line}", bold=True)
        run_command(shlex.split(line))

    started = time.monotonic()
    _make_room(output)
    with contextlib.chdir(output), private_daemon(Path("state").absolute()) as address:
        os.environ["TUNERD_SERVER"] = address
        _say(f"Building a pocket-size Stable Diffusion 3 and folders of handwritten digits in {output} (40 s or so)")
        _build()
        _say("Training it from scratch on white digits, with a pause on the way")
        tunerd("start base.yaml --id base")
        tunerd("wait base --step 100")
        tunerd("pause base")
        tunerd("validate base --output images/paused")
        tunerd("resume base")
        tunerd("wait base")
        tunerd("validate base --output images/base")
        tunerd("download base digits-model")
        _say("Fine-tuning a LoRA on that model, and swapping its data to orange digits while it runs")
        tunerd("start lora.yaml --id lora --paused")
        tunerd(f"swap lora orange.yaml --at-step {SWAP_STEP}")
        tunerd("resume lora")
        tunerd("wait lora")
        tunerd("status lora")
        tunerd("download lora images/lora --images")
        tunerd("download lora orange-lora")
        tunerd("list")
        rows = {
            "Base model, paused early": Path("images/paused"),
            "Base model, trained": Path("images/base"),
            f"LoRA at step {SWAP_STEP}, before the swap": Path(f"images/lora/step-{SWAP_STEP:06d}"),
            f"LoRA at step {LORA_STEPS}, after the swap to orange digits": Path(f"images/lora/step-{LORA_STEPS:06d}"),
        }
        draw_sheet(rows, DIGITS.split(", "), Path("contact-sheet.png"))
    _say(f"Done in {time.monotonic() - started:.0f} s. Look at {output / 'contact-sheet.png'}")
    click.echo(f"To try the commands yourself, go to {output} and start the daemon: tunerd serve --state-dir state")


def _say(text: str) -> None:
    click.secho(f"\n# {text}", fg="cyan")


def _make_room(output: Path) -> None:
    output.mkdir(parents=True, exist_ok=True)
    if any(output.iterdir()) and not (output / MARKER).exists():
        raise RefusedError(f"{output} holds files that are not from a demo. Give --output a new or empty folder.")
    (output / MARKER).touch()
    for name in LEFT_BY_THE_DEMO:
        shutil.rmtree(output / name, ignore_errors=True)


def _build() -> None:
    for name, text in SPECS.items():
        Path(name).write_text(text)
    built = subprocess.run([*server_command("tunerd_trainer.pocket"), "."], capture_output=True, text=True)
    if built.returncode:
        raise FailedError(f"The pocket model could not be built:\n{built.stderr}")
