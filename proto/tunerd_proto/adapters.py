"""What a run that continues keeps of its adapter. The client, the daemon and the library all use this."""

from copy import deepcopy

from tunerd_proto.v1 import RunSpec


def with_stored_targets(written: RunSpec, stored: RunSpec) -> RunSpec:
    """A run that continues keeps its adapter's layers, even if the family's default targets have changed since."""
    spec = deepcopy(written)
    if (spec.method or "lora") == stored.method and not spec.lora.targets and stored.lora.targets:
        spec.lora.targets.extend(stored.lora.targets)
    if stored.lora.init and not stored.lora.text_encoders and not spec.lora.HasField("text_encoders"):
        spec.lora.text_encoders = False  # Or else text encoder weights in lora.init would now imply true.
    return spec
