import psutil

from tunerd_trainer.models.quantization import quantizable_layers


def share_left_in_files(model):
    """Of the weights that would be packed, by where the kernel says that they lie."""
    maps = (each for each in psutil.Process().memory_maps(grouped=False) if each.path.endswith(".safetensors"))
    spans = [range(*(int(end, 16) for end in each.addr.split("-"))) for each in maps]
    weights = [next(model.get_submodule(name).parameters()) for name in quantizable_layers(model)]
    mapped = [weight for weight in weights if any(weight.data_ptr() in span for span in spans)]
    return sum(weight.numel() for weight in mapped) / sum(weight.numel() for weight in weights)
