"""One definition of each model, shared by eager runs, `torch.compile` and export."""
