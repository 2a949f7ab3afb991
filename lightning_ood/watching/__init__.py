"""Watching the steps of a loop that the user drives, to learn from them and score their rows."""
