import copy

import peft
import pytest
import torch

from tunerd_trainer.models.methods.lora_layer import make_lean


def outcome(model, inputs, autocast):
    """The output and the gradients, and the bytes that were kept for the backward pass."""
    inputs, kept = inputs.clone().requires_grad_(), {}
    torch.manual_seed(1)

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with (
        torch.autocast("cpu", torch.bfloat16, enabled=autocast),
        torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor),
    ):
        outputs = model(inputs)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    gradients = torch.autograd.grad(outputs.float().square().sum(), [inputs, *trained])
    return [each.float() for each in (outputs, *gradients)], sum(kept.values())


@pytest.mark.parametrize("shape", [(5, 32), (2, 50, 32)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize(
    "options", [{}, {"lora_dropout": 0.3}, {"use_dora": True}, {"use_dora": True, "lora_dropout": 0.3}], ids=str
)
def test_the_lean_layer_gives_pefts_output_and_gradients_and_keeps_no_more(options, shape, dtype, tolerance):
    torch.manual_seed(0)
    stock = torch.nn.Sequential(torch.nn.Linear(32, 48)).to(dtype).requires_grad_(False)
    peft.inject_adapter_in_model(
        peft.LoraConfig(r=4, lora_alpha=12, target_modules=["0"], init_lora_weights=False, **options), stock
    )
    for adapter in (stock[0].lora_A, stock[0].lora_B, stock[0].lora_magnitude_vector):
        adapter.float()
    for lengths in stock[0].lora_magnitude_vector.parameters():
        lengths.data *= 1 + torch.rand(48)
    make_lean(lean := copy.deepcopy(stock))
    inputs = torch.randn(shape).to(dtype)

    theirs, their_bytes = outcome(stock, inputs, autocast=dtype == torch.bfloat16)
    ours, our_bytes = outcome(lean, inputs, autocast=False)

    assert type(lean[0]) is not type(stock[0])
    assert (
        max(((our - their).norm() / their.norm()).item() for our, their in zip(ours, theirs, strict=True)) < tolerance
    )
    assert our_bytes <= their_bytes
