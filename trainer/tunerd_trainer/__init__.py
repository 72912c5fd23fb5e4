"""The trainer. `tunerd_trainer.library.train` runs it in this process; importing the package loads no torch."""
