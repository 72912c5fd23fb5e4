"""How far encoding in half precision moves a pretrained VAE's latents of real photographs from those in fp32.

python -m benchmarks.image_encoding [--model stabilityai/sd-vae-ft-mse] [--side 256] [--device cuda]
"""

import argparse

import torch
from diffusers import AutoencoderKL
from diffusers.image_processor import VaeImageProcessor
from PIL import Image, ImageOps
from skimage import data
from torch.overrides import TorchFunctionMode

PHOTOGRAPHS = (data.astronaut, data.chelsea, data.coffee, data.rocket)


class WideConvolutions(TorchFunctionMode):
    """They add up in fp32 and round once, as a GPU's do. A CPU with no hardware for half precision is far too slow."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is not torch.conv2d or not args[0].is_cpu:
            return function(*args, **(kwargs or {}))
        return function(*(each.float() if torch.is_tensor(each) else each for each in args)).to(args[0].dtype)


@torch.no_grad()
def posterior(model, pixels, dtype):
    vae = AutoencoderKL.from_pretrained(model, dtype=dtype).to(pixels.device)
    with WideConvolutions():
        encoded = [vae.encode(one[None].to(dtype)).latent_dist for one in pixels]
    return (torch.cat([getattr(each, name).float() for each in encoded]) for name in ("mean", "std"))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="stabilityai/sd-vae-ft-mse")
    parser.add_argument("--side", default=256, type=int)
    parser.add_argument("--device", default="cpu", type=torch.device)
    arguments = parser.parse_args()
    images = [ImageOps.fit(Image.fromarray(photograph()), (arguments.side,) * 2) for photograph in PHOTOGRAPHS]
    pixels = VaeImageProcessor().preprocess(images).to(arguments.device)
    exact, std = posterior(arguments.model, pixels, torch.float32)
    print(f"the posterior's own deviation: {std.norm() / exact.norm():.3%} of the latents")
    for dtype in (torch.bfloat16, torch.float16):
        error = next(posterior(arguments.model, pixels, dtype)) - exact
        times, largest = error.norm() / std.norm(), error.abs().max() / exact.std()
        print(f"{dtype}: {error.norm() / exact.norm():.3%}, {times:.1f} times that; the largest error is {largest:.1%}")


if __name__ == "__main__":
    main()
