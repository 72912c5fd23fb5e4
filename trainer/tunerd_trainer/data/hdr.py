"""Turns HDR video, as phones record it by default, into the SDR pixels that models are trained on."""

import numpy as np
from numpy.typing import NDArray

Colours = NDArray[np.float32]

PQ, HLG = 16, 18  # FFmpeg's numbers for the two transfer functions of ITU-R BT.2100.
WHITE_NITS, HLG_PEAK_NITS = 203, 1000  # As in ITU-R BT.2408.
KNEE = 0.5  # Light above this share of white is compressed, so that highlights keep their detail.
SDR_GAMMA = 2.4
LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
TO_BT709 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32)


def tone_mapped(signal: Colours, transfer: int) -> NDArray[np.uint8]:
    """`signal` is BT.2020 RGB from 0 to 1, with the channels last."""
    nits = _pq_nits(signal) if transfer == PQ else _hlg_nits(signal)
    light = (nits / WHITE_NITS @ TO_BT709.T).clip(0)
    brightest = light.max(axis=-1, keepdims=True).clip(KNEE)  # Scaling all three channels alike keeps the hue.
    compressed = 1 - (1 - KNEE) ** 2 / (brightest + 1 - 2 * KNEE)
    pixels: NDArray[np.uint8] = (255 * (light * compressed / brightest) ** (1 / SDR_GAMMA)).round().astype(np.uint8)
    return pixels


def _pq_nits(signal: Colours) -> Colours:
    root = signal ** (32 / 2523)
    nits: Colours = 10_000 * ((root - 107 / 128).clip(0) / (2413 / 128 - 2392 / 128 * root)) ** (8192 / 1305)
    return nits


def _hlg_nits(signal: Colours) -> Colours:
    scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    nits: Colours = HLG_PEAK_NITS * (scene @ LUMINANCE)[..., None] ** 0.2 * scene
    return nits
