"""How far each precision and `model.text_quantization` moves a pretrained T5's encoding from that in fp32.

python -m benchmarks.text_encoding [--model google/flan-t5-base] [--device cuda]
"""

import argparse

import torch
from transformers import AutoTokenizer, T5EncoderModel

from tunerd_trainer.core.choices import WEIGHT_ONLY
from tunerd_trainer.models.quantization import quantize_onto
from tunerd_trainer.models.weight_formats import PACKERS

CAPTIONS = (
    "a photo of sks fox",
    "A watercolour of a harbour at dusk, with three fishing boats and a lighthouse on the left.",
    "portrait, 35mm film, shallow depth of field, freckles, looking at viewer, green background",
    'A shop window in the rain. A neon sign in it reads "OPEN 24 HOURS", and a cat sleeps beneath the sign.',
)


@torch.no_grad()
def encodings(model, device, dtype, quantization="none"):
    tokenizer, encoder = AutoTokenizer.from_pretrained(model), T5EncoderModel.from_pretrained(model, dtype=dtype)
    if quantization in PACKERS:
        quantize_onto(encoder.requires_grad_(False), PACKERS[quantization], device)
    encoder.to(device)
    return torch.cat([encoder(**tokenizer(each, return_tensors="pt").to(device))[0][0].float() for each in CAPTIONS])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="google/flan-t5-base")
    parser.add_argument("--device", default="cpu", type=torch.device)
    arguments = parser.parse_args()
    exact = encodings(arguments.model, arguments.device, torch.float32)
    for quantization in ("none", *WEIGHT_ONLY):
        for dtype in (torch.bfloat16, torch.float16):
            error = (encodings(arguments.model, arguments.device, dtype, quantization) - exact).norm() / exact.norm()
            print(f"{quantization:14}{dtype!s:16}{error:.1%}", flush=True)


if __name__ == "__main__":
    main()
