"""Groups of layers, by the names that `lora.targets` takes."""

ATTENTION = ("to_q", "to_k", "to_v", "to_out.0")
JOINT_ATTENTION = (*ATTENTION, "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out")
MLP = ("ff.net.0.proj", "ff.net.2")
JOINT_MLP = (*MLP, "ff_context.net.0.proj", "ff_context.net.2")
JOINT_BLOCKS = (*JOINT_ATTENTION, *JOINT_MLP, "norm1.linear", "norm1_context.linear")
UNET_TRANSFORMERS = (*ATTENTION, *MLP, "proj_in", "proj_out")
UNET_RESNETS = ("conv1", "conv2", "conv_shortcut", "time_emb_proj", "downsamplers.0.conv", "upsamplers.0.conv")
