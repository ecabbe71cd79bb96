"""Training a drafter. `pipeline.train` is the whole of it, top to bottom."""
