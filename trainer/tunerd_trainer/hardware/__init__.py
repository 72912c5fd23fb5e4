"""The machine's devices and limits, and the device and dtype of each part of a run."""
