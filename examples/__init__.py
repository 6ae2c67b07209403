"""These examples can be run. Start with `python -m examples.local_energy`."""
