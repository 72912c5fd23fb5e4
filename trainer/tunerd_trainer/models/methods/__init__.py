"""The training methods. Each owns the weights that it trains, their export and its part of the model card."""

from tunerd_proto.v1 import RunSpec
from tunerd_trainer.models.methods.controlnet import ControlNet
from tunerd_trainer.models.methods.full import BitFit, Full
from tunerd_trainer.models.methods.lokr import Lokr
from tunerd_trainer.models.methods.lora import Lora
from tunerd_trainer.models.methods.method import Method

METHODS: dict[str, type[Method]] = {
    "lora": Lora,
    "dora": Lora,
    "lokr": Lokr,
    "full": Full,
    "bitfit": BitFit,
    "controlnet": ControlNet,
}


def method_of(spec: RunSpec) -> Method:
    return METHODS[spec.method](spec)
