"""`tunerd demo --pretrained`: a LoRA that teaches a published model of cars and animals to generate faces."""

from pathlib import Path

from tunerd.demo.sheet import draw_sheet
from tunerd.demo.tour import SHEET, Tour, Tunerd, say

MODEL, SWAP_STEP, STEPS = "google/ddpm-cifar10-32", 40, 240

SPECS = {
    "faces.yaml": f"""\
model: {{path: {MODEL}}}
lora: {{rank: 8}}
steps: {STEPS}
batch_size: 4
optimizer: {{learning_rate: 3e-3, schedule: cosine, warmup_steps: 10}}
objective:
  timestep_bias: {{strategy: range, begin: 200, end: 750, multiplier: 4}}  # These timesteps decide the shapes.
datasets:
  - {{path: few-faces, flip: true}}
validation:
  datasets: [{{path: held-out-faces}}]
  images_per_prompt: 8
  every: {STEPS}
gates: {{min_improvement: 0.05}}
""",
    "more-faces.yaml": """\
datasets:
  - {path: all-faces, flip: true}
""",
}


def _script(tunerd: Tunerd) -> None:
    say(f"Training a LoRA for {MODEL} (143 MB) on 20 photographs, with 8 others held out")
    tunerd("start faces.yaml --id faces")
    tunerd(f"wait faces --step {SWAP_STEP}")
    say("Pausing the run to generate images, and swapping to a folder of 92 photographs")
    tunerd("pause faces --hold")
    tunerd("validate faces --output images/paused")
    tunerd("swap faces more-faces.yaml")
    tunerd("resume faces")
    say("The run succeeds only if it passes its gate: a held-out loss 5% below the base model's")
    tunerd("wait faces")
    tunerd("status faces")
    tunerd("download faces images/faces --images")
    tunerd("download faces faces-lora")
    rows = {
        f"{MODEL}, as published": Path("images/faces/step-000000"),
        "With the LoRA, paused early; from the same noise": Path("images/paused"),
        f"With the LoRA, after {STEPS} steps on faces": Path(f"images/faces/step-{STEPS:06d}"),
    }
    draw_sheet(rows, [""] * 8, SHEET)


TOUR = Tour(
    builder="tunerd_trainer.demo.faces",
    building="Writing folders of photographs",
    specs=SPECS,
    folders=("few-faces", "all-faces", "held-out-faces", "faces-lora"),
    script=_script,
)
