"""Tiny image models to score with, and the scores computed directly, with stock transformers and NumPy."""

import numpy as np
import torch
import transformers
from PIL import Image

DEFAULT_SCORER = "facebook/dinov2-small"
TOWER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION = TOWER | {"image_size": 16, "patch_size": 4, "initializer_range": 0.5}


@torch.random.fork_rng()
def write_scorer(folder, kind="dinov2", **options):
    torch.manual_seed(0)
    model = {
        "dinov2": lambda: transformers.Dinov2Model(transformers.Dinov2Config(**VISION)),
        "vit": lambda: transformers.ViTModel(transformers.ViTConfig(**VISION), add_pooling_layer=False),
        "clip": lambda: transformers.CLIPModel(
            transformers.CLIPConfig(text_config=TOWER | {"vocab_size": 49408}, vision_config=VISION, projection_dim=8)
        ),
        "resnet": lambda: transformers.ResNetModel(
            transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
        ),
        "text": lambda: transformers.BertModel(transformers.BertConfig(**TOWER, vocab_size=8)),
    }[kind]()
    model.save_pretrained(folder, **options)
    crop = {"size": {"shortest_edge": 18}, "crop_size": {"height": 16, "width": 16}}
    transformers.BitImageProcessorPil(**crop).save_pretrained(folder)
    return folder


@torch.no_grad()
def similarities(scorer, first, second, embedding=lambda model, inputs: model(**inputs).last_hidden_state[:, 0]):
    """The cosine similarity of each image in `first` to each in `second`. Each is an image or its path."""
    model = transformers.AutoModel.from_pretrained(scorer)
    processor = transformers.AutoImageProcessor.from_pretrained(scorer, backend="pil")

    def embedded(images):
        opened = [(each if isinstance(each, Image.Image) else Image.open(each)).convert("RGB") for each in images]
        rows = embedding(model, processor(opened, return_tensors="pt")).flatten(1).double().numpy()
        return rows / np.linalg.norm(rows, axis=1, keepdims=True)

    return embedded(first) @ embedded(second).T
