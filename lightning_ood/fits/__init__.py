"""Keeping fits in memory and in files, and finding the one that serves given weights."""
