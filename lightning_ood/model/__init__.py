"""Reading features and logits from a model, with torch alone."""
