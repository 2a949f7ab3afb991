"""The guard: a model with a verdict on each input, and the reasons for it."""
