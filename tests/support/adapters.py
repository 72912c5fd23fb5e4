"""Adapters that are attached and exported without a run, and the weights that adapted layers act with."""

import re

import safetensors
import torch
from safetensors.torch import save_file
from transformers import CLIPPreTrainedModel

from tests.support.stock import denoiser_of
from tunerd_proto.v1 import ExportSpec
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.engine.setup import load_modules
from tunerd_trainer.handshake.check import check_rules
from tunerd_trainer.hardware.machine import describe_machine
from tunerd_trainer.hardware.placement import Placement
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.models.methods import method_of
from tunerd_trainer.models.methods.method import TrainedWeights
from tunerd_trainer.models.modules import Modules

LAYERS = (torch.nn.Linear, torch.nn.Conv2d)


def attached(spec):
    """The base model, and its modules at step 0."""
    recipe = check_rules(spec, describe_machine()).recipe
    model = BaseModel(recipe)
    model.spec = recipe.spec
    return model, load_modules(model, recipe.spec, Placement.of(recipe.spec, "cpu")).eval()


def randomize(modules):
    torch.manual_seed(0)
    for weight in modules.trained_parameters().values():
        weight.data += 0.05 * torch.randn_like(weight)
    return modules


def export(model, modules, folder, format="auto"):
    tensors = {name: weight.detach() for name, weight in modules.trained_parameters().items()}
    save_file(tensors, file := folder / "checkpoint")
    weights = TrainedWeights(1, file, tensors.__getitem__, ExportSpec(format=format), torch.float32)
    method_of(model.spec).export(weights, model, folder, Reporter(lambda report: None))
    files = [path.name for path in folder.iterdir()]
    return method_of(model.spec).card_text(model.layout, weights.options, files)


def loaded_by(card, pipeline, folder):
    """The weights that the card's loading code leaves `pipeline` with."""
    names = {"pipeline": pipeline, "folder": str(folder), "re": re, "torch": torch, "safetensors": safetensors}
    exec("\n".join(card.loading), names)
    layers = modules_of(networks_of(pipeline))
    plain = {
        name: each.weight
        for name, each in layers.items()
        if type(each) in LAYERS and not re.search(r"base_layer|lo(ra|kr)_", name)
    }
    return plain | matrices_of(networks_of(pipeline))


def text_encoders_of(pipeline):
    return {name: each for name, each in pipeline.components.items() if isinstance(each, CLIPPreTrainedModel)}


def networks_of(owner):
    """Of a pipeline or of tunerd's modules, by the prefix of their layers' names."""
    if isinstance(owner, Modules):
        return {"": owner.denoiser, **owner.text_encoders}
    return {"": denoiser_of(owner), **text_encoders_of(owner)}


def modules_of(networks):
    return {name: each for prefix, network in networks.items() for name, each in network.named_modules(prefix=prefix)}


@torch.no_grad()
def matrices_of(networks):
    """Each adapted layer's weight, measured by running the layer on one impulse for each number of its input."""
    matrices = {}
    for name, layer in modules_of(networks).items():
        if hasattr(layer, "base_layer"):
            shape = layer.base_layer.weight.shape
            impulses = torch.eye(shape[1:].numel()).view(-1, *shape[1:])
            if len(shape) == 4:  # With this margin, the output at the kernel's radius sees the impulses' whole kernel.
                margin = (layer.base_layer.stride[0] - 1) * (radius := layer.base_layer.padding[0])
                impulses = torch.nn.functional.pad(impulses, [margin] * 4)
            outputs = layer(impulses) - layer(0 * impulses)
            matrices[name] = (outputs[..., radius, radius] if len(shape) == 4 else outputs).T.reshape(shape)
    return matrices


def assert_same_change(found, expected, base, tolerance=1e-3):
    """Both map layers to their weights. A layer that one lacks must be as it is in the pipeline `base`."""
    layers = modules_of(networks_of(base))
    changes = {
        name: [each.get(name, layers[name].weight) - layers[name].weight for each in (found, expected)]
        for name in found | expected
    }
    assert any(wanted.norm() > 0 for _, wanted in changes.values())
    wrong = [
        name for name, (got, wanted) in changes.items() if (got - wanted).norm() > tolerance * wanted.norm() + 1e-4
    ]
    assert not wrong, f"{len(wrong)} layers differ, such as {wrong[0]}"
