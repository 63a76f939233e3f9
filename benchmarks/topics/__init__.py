"""One file per topic. Its `WORKLOADS` maps names to functions that take a `Benchmark`."""
