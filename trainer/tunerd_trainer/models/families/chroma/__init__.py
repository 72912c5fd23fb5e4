"""Chroma: FLUX.1's blocks with T5 alone, and no embedded guidance."""
