"""The layers in each architecture's blocks, by the names that `lora.targets` takes."""

from dataclasses import dataclass

ATTENTION = ("to_q", "to_k", "to_v", "to_out.0")
JOINT_ATTENTION = (*ATTENTION, "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out")
MLP = ("ff.net.0.proj", "ff.net.2")
JOINT_MLP = (*MLP, "ff_context.net.0.proj", "ff_context.net.2")
UNET_RESNETS = ("conv1", "conv2", "conv_shortcut", "time_emb_proj", "downsamplers.0.conv", "upsamplers.0.conv")
MODULATIONS = ("norm1.linear", "norm1_context.linear")


@dataclass(frozen=True)
class BlockLayers:
    """Each is a list of `lora.targets`."""

    attention: tuple[str, ...]
    feed_forward: tuple[str, ...] = ()
    others: tuple[str, ...] = ()

    @property
    def all(self) -> tuple[str, ...]:
        return (*self.attention, *self.feed_forward, *self.others)


UNET = BlockLayers(ATTENTION, MLP, ("proj_in", "proj_out"))
DEEPFLOYD = BlockLayers((*ATTENTION, "add_k_proj", "add_v_proj"))
PIXART = BlockLayers(ATTENTION, MLP)
SD3 = BlockLayers(JOINT_ATTENTION, JOINT_MLP, MODULATIONS)
CHROMA = BlockLayers(JOINT_ATTENTION, JOINT_MLP, ("proj_mlp", "proj_out"))
FLUX = BlockLayers(JOINT_ATTENTION, JOINT_MLP, (*CHROMA.others, *MODULATIONS, "norm.linear"))
FLUX2 = BlockLayers(JOINT_ATTENTION, ("linear_in", "linear_out"), ("to_qkv_mlp_proj", "attn.to_out"))
QWEN = BlockLayers(
    JOINT_ATTENTION,
    ("img_mlp.net.0.proj", "img_mlp.net.2", "txt_mlp.net.0.proj", "txt_mlp.net.2"),
    ("img_mod.1", "txt_mod.1"),
)
Z_IMAGE = BlockLayers(ATTENTION, ("feed_forward.w1", "feed_forward.w2", "feed_forward.w3"), ("adaLN_modulation.0",))
KREA2 = BlockLayers((*ATTENTION, "to_gate"), ("ff.gate", "ff.up", "ff.down"))
F_LITE = BlockLayers(("qkv", "q", "context_kv", "proj"), ("mlp.0", "mlp.2"), ("adaLN_modulation.1",))
