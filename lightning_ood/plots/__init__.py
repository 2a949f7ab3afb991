"""Matplotlib figures of results. They never touch pyplot, so they need no display."""
