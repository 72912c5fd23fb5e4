"""The step, the loop, and what they leave behind: checkpoints, images and exports."""
