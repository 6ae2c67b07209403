"""Runnable examples. Start with `python -m examples.local_energy`."""
