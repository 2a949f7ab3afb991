"""Data as users give it, and which of its rows each rank reads. Nothing here runs a model."""
