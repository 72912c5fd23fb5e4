"""PixArt Sigma. Its denoiser masks the text's padding, and also predicts a variance that its sampler ignores."""
