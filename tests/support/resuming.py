"""Stops a library run part of the way, and reads the state in which a run of 7 steps ended."""

import pytest

from tunerd_trainer.library import train


def last_state(folder):
    return {path.name: path.read_bytes() for path in (folder / "checkpoints" / "step-000007").glob("*.safetensors")}


def interrupt(spec, folder, step):
    def on_event(event):
        if event.HasField("step_done") and event.step == step:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(spec, folder, on_event=on_event)
