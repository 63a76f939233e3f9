"""The GPU targets: `python -m benchmarks.accelerator`."""
