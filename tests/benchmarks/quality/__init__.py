"""Detection quality, on whole networks and on their features."""
