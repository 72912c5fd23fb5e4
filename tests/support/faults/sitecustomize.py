"""Makes a daemon's training jobs misbehave, with no hook in the product.

With this folder on PYTHONPATH, each job forked from the zygote reads the JSON file that TUNERD_TEST_FAULTS names, at
every call of the SD3 denoiser. The file says what should go wrong there, and in which `rank` if not in all.
"""

import ctypes
import json
import os
import sys
import threading
from pathlib import Path


def sabotage():
    import torch
    from diffusers import SD3Transformer2DModel

    if SD3Transformer2DModel.forward.__name__ == "faulty":  # A job's own child.
        return
    torch.cuda._is_in_bad_fork = lambda: "bad_fork" in Path(os.environ["TUNERD_TEST_FAULTS"]).read_text()
    if torch.cuda._is_in_bad_fork():  # Without a card, it would not matter.
        torch.cuda.device_count = lambda: 1
    if "small_host" in Path(os.environ["TUNERD_TEST_FAULTS"]).read_text():
        from tunerd_trainer.run.checkpoints import writer

        writer.host_has_room = lambda size: False
    forward = SD3Transformer2DModel.forward
    calls = 0

    def faulty(self, hidden_states, **arguments):
        nonlocal calls
        if Path("/proc/self/comm").read_text().strip() != "tunerd-train":
            return forward(self, hidden_states, **arguments)
        faults = json.loads(Path(os.environ["TUNERD_TEST_FAULTS"]).read_text())
        if faults.get("rank") not in (None, int(os.environ.get("RANK", 0))):
            return forward(self, hidden_states, **arguments)
        calls += self.training
        if self.training and calls > faults.get("segfault_after", calls):
            ctypes.string_at(0)
        if self.training and calls > faults.get("hang_after", calls):
            threading.Event().wait()
        if not self.training and calls == faults.get("segfault_validating_after"):
            Path(os.environ["TUNERD_TEST_FAULTS"]).write_text("{}")  # Only once.
            ctypes.string_at(0)
        load = len(hidden_states) * hidden_states.shape[-1] / (2 if self.is_gradient_checkpointing else 1)
        if load > faults.get("training_room" if self.training else "validation_room", load):
            torch.empty(2**60, dtype=torch.uint8)
        (output,) = forward(self, hidden_states, **arguments)
        return (output * float("nan") if self.training and calls in faults.get("nan_calls", ()) else output,)

    def faulty_gather(*arguments, **named):
        faults = json.loads(Path(os.environ["TUNERD_TEST_FAULTS"]).read_text())
        if faults.get("no_room_to_gather") and not torch.is_grad_enabled() and os.environ["RANK"] == "0":
            torch.empty(2**60, dtype=torch.uint8)
        return gather(*arguments, **named)

    SD3Transformer2DModel.forward = faulty
    group = sys.modules["torch.distributed.fsdp._fully_shard._fsdp_param_group"]
    gather, group.foreach_all_gather = group.foreach_all_gather, faulty_gather


if "tunerd_server.worker.zygote" in sys.orig_argv and "--job" not in sys.orig_argv:
    os.register_at_fork(after_in_child=lambda: "tunerd_server.worker.jobs" in sys.modules and sabotage())
