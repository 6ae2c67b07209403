"""Models and timings. Run `python -m benchmarks --help`."""
