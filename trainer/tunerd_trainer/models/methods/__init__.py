"""The training methods. Each owns the weights that it trains, their export and its part of the model card."""
