"""The process that JAX runs in: its platforms, devices, resource limits and compiled code."""
