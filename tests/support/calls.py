"""Compares the calls that tunerd and a stock pipeline make to a denoiser."""

import inspect

import numpy as np
import torch

from tests.support.stock import denoiser_of, stock_latents, unpacked
from tunerd_trainer.models.objectives import Example


def record_calls(module):
    """The arguments of each forward call by name, defaults included, and its output."""
    calls = []

    def record(module, args, kwargs, output):
        bound = inspect.signature(module.forward).bind(*args, **kwargs)
        bound.apply_defaults()
        calls.append((bound.arguments, output if torch.is_tensor(output) else output[0]))

    module.register_forward_hook(record, with_kwargs=True)
    return calls


def assert_same(ours, stock, name):
    if isinstance(stock, dict) and stock:
        assert ours.keys() == stock.keys()
        for key in stock:
            assert_same(ours[key], stock[key], key)
    elif isinstance(stock, list) and stock and torch.is_tensor(stock[0]):
        assert_same(torch.stack(ours), torch.stack(stock), name)
    elif isinstance(stock, torch.Tensor):
        expected = stock.expand(1) if stock.ndim == 0 else stock
        tolerance = 1e-4 if name == "hidden_states" else 1e-6  # A VAE's rounding depends on its input's strides.
        torch.testing.assert_close(
            ours, expected.to(ours.dtype), rtol=1e-5, atol=tolerance, msg=lambda why: f"{name}: {why}"
        )
    else:
        assert (ours or None) == (stock or None), name


def as_tunerd_passes(family, stock):
    """The stock arguments without the text's masked padding, and without what only repeats a default."""
    text = stock.get("encoder_hidden_states")
    if family == "krea2":
        kept = torch.cat([stock["encoder_attention_mask"][0], torch.ones(stock["hidden_states"].shape[1], dtype=bool)])
        changes = {"position_ids": stock["position_ids"][kept], "encoder_attention_mask": None}
        return stock | changes | {"encoder_hidden_states": text[:, kept[: text.shape[1]]]}
    if family == "pixart-sigma":
        kept = stock["encoder_attention_mask"][0].bool()
        return stock | {"encoder_hidden_states": text[:, kept], "encoder_attention_mask": None}
    if family == "chroma":
        kept = stock["attention_mask"][0, : text.shape[1]]
        return stock | {
            "encoder_hidden_states": text[:, kept],
            "txt_ids": stock["txt_ids"][kept],
            "attention_mask": None,
        }
    if family.startswith("flux2"):  # The denoiser takes positions with or without a batch dimension.
        return stock | {name: stock[name][0] for name in ("img_ids", "txt_ids")}
    return stock


def assert_called_as_in_stock(family, stock, prepared, monkeypatch, width, height, **options):
    """`prepared` has one sample of this size. The outputs must be equal too, so dropping padding must be exact."""
    stock_calls = record_calls(denoiser_of(stock))
    options |= {"use_kv_cache": False} if family == "qwen-image-2.1" else {}
    stock_latents(stock, family, 3, width, height, **options)
    expected, stock_output = stock_calls[1]
    noisy = unpacked(family, next(iter(expected.values())), width, height)[0].numpy()
    timesteps = 1000 * stock.times if family == "f-lite" else stock.scheduler.timesteps
    example = Example(noisy, timesteps[1].item(), np.zeros_like(noisy))
    objective = type(prepared.model.family.objective(prepared.spec.objective))
    monkeypatch.setattr(objective, "add_noise", lambda *arguments: example)  # The stock pipeline's latent and time.
    state = prepared.load_state()
    our_calls = record_calls(state.modules.denoiser)
    (microbatch,) = prepared.batch()

    prediction = prepared.model.family.denoise(state.modules, microbatch.to(prepared.placement).inputs)

    assert_same(our_calls[0][0], as_tunerd_passes(family, expected), "arguments")
    stock_prediction = unpacked(family, stock_output, width, height)[:, : len(noisy)]
    torch.testing.assert_close(prediction, stock_prediction, rtol=1e-4, atol=1e-5)
