"""The file format of `Fit.save`, which docs/saving.md specifies."""
