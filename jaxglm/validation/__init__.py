"""Conversion, alignment and checks of callers' arguments."""
