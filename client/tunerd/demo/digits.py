"""`tunerd demo`: a tiny model, trained from scratch with no download."""

from pathlib import Path

from tunerd.demo.sheet import draw_sheet
from tunerd.demo.tour import SHEET, Tour, Tunerd, say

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


def _script(tunerd: Tunerd) -> None:
    say("Training the demo model from scratch on white digits, with a pause on the way")
    tunerd("start base.yaml --id base")
    tunerd("wait base --step 100")
    tunerd("pause base")
    tunerd("validate base --output images/paused")
    tunerd("resume base")
    tunerd("wait base")
    tunerd("validate base --output images/base")
    tunerd("download base digits-model")
    say("Fine-tuning a LoRA on that model, and swapping its data to orange digits while it runs")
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
    draw_sheet(rows, [f'"{word}"' for word in DIGITS.split(", ")], SHEET)


TOUR = Tour(
    builder="tunerd_trainer.demo",
    building="Building a tiny Stable Diffusion 3 demo model and folders of digits (40 s or so)",
    specs=SPECS,
    folders=("model", "white-digits", "orange-digits", "digits-model", "orange-lora"),
    script=_script,
)
