"""F Lite. diffusers has neither its denoiser nor a pipeline for it, so both are written here."""
