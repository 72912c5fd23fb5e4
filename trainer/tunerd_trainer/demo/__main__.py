"""`python -m tunerd_trainer.demo FOLDER` writes `FOLDER/model` and a `FOLDER/<ink>-digits` for each ink."""

import sys
from pathlib import Path

from tunerd_trainer.core.imports import hidden

if __name__ == "__main__":
    with hidden("torchao", "bitsandbytes"):  # diffusers would import both, and bitsandbytes may contact the Hub.
        from tunerd_trainer.demo.digits import INKS, write_digits
        from tunerd_trainer.demo.model import build_pipeline

        folder = Path(sys.argv[1])
        for ink in INKS:
            write_digits(folder / f"{ink}-digits", ink)
        build_pipeline().save_pretrained(folder / "model")
