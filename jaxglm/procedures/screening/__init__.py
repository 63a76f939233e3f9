"""Screens: each of many candidate columns joins shared covariates in turn."""

from jaxglm.procedures.screening.driver import screen
from jaxglm.procedures.screening.result import Screen

__all__ = ["Screen", "screen"]
