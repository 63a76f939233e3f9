"""Mapping a function over a batch: blocks, threads and devices. No statistics."""
