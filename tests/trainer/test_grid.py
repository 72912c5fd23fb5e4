import pytest

from benchmarks import grid
from tests.support.models import FAMILIES

FREEZING = ("adamw", "adamw8bit-bnb", "adafactor", "prodigy", "adamw-schedule-free")
ONE_FAMILY = grid.sample(["sd3"], "cpu")
EVERY_FAMILY = [cell for cell in grid.sample(FAMILIES, "cpu") if cell not in ONE_FAMILY]


def compiles_more(cell):
    """torchao compiles for each optimizer and kind of weight. CI compiles only the 8-bit one, for a LoRA."""
    if cell.method == "full" and cell.quantization != "none":  # It is refused.
        return False
    return "bit-torchao" in cell.optimizer and (cell.optimizer, cell.method) != ("adamw8bit-torchao", "lora")


@pytest.mark.parametrize(
    "cell",
    [
        *(
            pytest.param(cell, marks=pytest.mark.full if compiles_more(cell) else pytest.mark.slow)
            for cell in ONE_FAMILY
        ),
        *(pytest.param(cell, marks=pytest.mark.full) for cell in EVERY_FAMILY),
    ],
    ids=" ".join,
)
def test_a_cell_trains_validates_and_resumes_or_is_refused_for_its_true_cause(cell, models, images, tmp_path):
    causes = {
        "BF16_WEIGHTS_FREEZE": cell.precision == "pure-bf16" and cell.optimizer in FREEZING,
        "FULL_NEEDS_UNQUANTIZED": cell.method == "full" and cell.quantization != "none",
    }

    outcome = grid.run_cell(
        grid.spec_of(cell, models[cell.family], images, "cpu"), tmp_path / "run", tmp_path / "cache"
    )

    assert outcome == (" ".join(code for code, applies in causes.items() if applies) or "ok")
