"""FLUX.2 dev, which generates and edits, conditioned on three layers of Mistral Small."""
