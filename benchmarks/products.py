"""The error of 8-bit products on a pretrained T5's layers, on their real inputs and gradients.

python -m benchmarks.products [--model google/flan-t5-base] [--device cuda]
"""

import argparse
import copy
import statistics
from contextlib import ExitStack
from unittest.mock import patch

import torch
from transformers import AutoTokenizer, T5EncoderModel

from benchmarks.text_encoding import CAPTIONS
from tunerd_trainer.models import matmul_8bit, w8a8
from tunerd_trainer.models.quantization import quantizable_layers, quantize_onto
from tunerd_trainer.models.weight_formats import PACKERS


def passes(encoder, tokens):
    """The output, and the gradient of a fixed random projection of it with respect to the embeddings."""
    embeddings = encoder.shared(tokens).requires_grad_()
    outputs = encoder(inputs_embeds=embeddings)[0]
    direction = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(0)).to(outputs)
    return outputs.detach(), torch.autograd.grad(outputs, embeddings, direction)[0]


def traffic_of(encoder, tokens):
    """Each layer's input, and the gradient of its output."""
    seen = {}
    with ExitStack() as hooks:
        for name in quantizable_layers(encoder):

            def record(layer, inputs, outputs, name=name):
                outputs.register_hook(lambda gradient: seen.update({name: (inputs[0].detach(), gradient)}))

            hooks.enter_context(encoder.get_submodule(name).register_forward_hook(record))
        passes(encoder, tokens)
    return seen


def layer_passes(layer, inputs, gradient):
    outputs = layer(inputs := inputs.clone().requires_grad_())
    return outputs.detach(), torch.autograd.grad(outputs, inputs, gradient)[0]


def errors(ours, theirs):
    return [((mine - exact).norm() / exact.norm()).item() for mine, exact in zip(ours, theirs, strict=True)]


def report(label, quantization, exact, tokens):
    quantize_onto(encoder := copy.deepcopy(exact), PACKERS[quantization], exact.device)
    by_layer = [
        errors(*(layer_passes(model.get_submodule(name), *seen) for model in (encoder, exact)))
        for name, seen in traffic_of(exact, tokens).items()
    ]
    layers = [f"{statistics.median(each):.1%} ({max(each):.1%})" for each in zip(*by_layer, strict=True)]
    whole = [f"{each:.1%}" for each in errors(passes(encoder, tokens), passes(exact, tokens))]
    print(f"{label:32}", *(each.ljust(16) for each in (*layers, *whole)), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="google/flan-t5-base")
    parser.add_argument("--device", default="cpu", type=torch.device)
    arguments = parser.parse_args()
    exact = T5EncoderModel.from_pretrained(arguments.model).requires_grad_(False).to(arguments.device)
    tokens = AutoTokenizer.from_pretrained(arguments.model)(" ".join(CAPTIONS), return_tensors="pt").input_ids
    common = (exact, tokens.to(arguments.device))
    print("Relative L2 errors: of a layer forward and backward (median and worst), of the output and of its gradient.")
    for name in ("int8-quanto", "nf4-bnb", "fp8-w8a8"):
        report(name, name, *common)
    if matmul_8bit.int8_weight_limit(arguments.device) < 127:
        report("int8-w8a8, 7-bit weights", "int8-w8a8", *common)
    with patch.object(matmul_8bit, "_lacks_vnni", lambda device: False):  # Slow on such a CPU, but as on a GPU.
        report("int8-w8a8", "int8-w8a8", *common)
        with patch.object(w8a8, "rotate", lambda rows: rows):
            report("int8-w8a8, not rotated", "int8-w8a8", *common)


if __name__ == "__main__":
    main()
