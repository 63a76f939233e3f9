"""Fits with absorbed factors: sparse algebra on the host, around compiled row derivatives."""
