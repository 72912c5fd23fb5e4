"""The layer names of Stability AI's UNet code, which kohya's SDXL trainer and ComfyUI use."""

import re

from tunerd_trainer.models.family_facts import Config, OriginalNames

KINDS = ("resnets", "attentions")


def unet_names(config: Config) -> OriginalNames:
    """The original numbers its blocks through, where diffusers numbers them within each resolution."""

    def position(match: re.Match[str]) -> tuple[str, int]:
        side, first = ("down", 1) if match[1] == "input" else ("up", 0)  # Input block 0 is `conv_in`.
        block, layer = divmod(int(match[2]) - first, config.get("layers_per_block", 2) + 1)
        return f"{side}_blocks.{block}", layer

    def sampler(match: re.Match[str]) -> str:
        return f"{position(match)[0]}.{'down' if match[1] == 'input' else 'up'}samplers.0.conv"

    def layer(match: re.Match[str]) -> str:
        block, index = position(match)
        return f"{block}.{KINDS[int(match[3])]}.{index}"

    return OriginalNames(
        {
            "^input_blocks.0.0$": "conv_in",
            "^out.2$": "conv_out",
            "^time_embed.0$": "time_embedding.linear_1",
            "^time_embed.2$": "time_embedding.linear_2",
            "^label_emb.0.0$": "add_embedding.linear_1",
            "^label_emb.0.2$": "add_embedding.linear_2",
            r"^(input|output)_blocks.(\d{1,3}).\d.(op|conv)$": sampler,
            r"^(input|output)_blocks.(\d{1,3}).([01])": layer,
            "^middle_block.0": "mid_block.resnets.0",
            "^middle_block.1": "mid_block.attentions.0",
            "^middle_block.2": "mid_block.resnets.1",
            "in_layers.2$": "conv1",
            "out_layers.3$": "conv2",
            "emb_layers.1$": "time_emb_proj",
            "skip_connection$": "conv_shortcut",
        }
    )
