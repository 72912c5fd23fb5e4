"""FLUX.1 Kontext: FLUX.1 with one reference image, whose tokens follow the target's."""
