"""The optimizer step: the training state, optimizers, the EMA, OOM recovery and distribution over processes."""
