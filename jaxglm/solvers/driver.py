"""The loop that every solver runs, traced or on the host."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxglm.numerics.types import Count


def loop_on_host(condition: Callable[[Any], Any], body: Callable[[Any], Any], state: Any) -> Any:
    """`lax.while_loop` for a body that reads data on the host."""
    while condition(state):
        state = body(state)
    return state


def run_iterations[State](
    name: str,
    step: Callable[[Count, State], State],
    should_continue: Callable[[State], Any],
    state: State,
    max_iterations: Any,
    loop: Callable[..., Any] = lax.while_loop,
) -> tuple[State, Count]:
    """Apply `step(iteration, state)` while `should_continue(state)`. Also returns the count.

    Profilers and `benchmarks.accelerator` find the loop by its `name`.
    """
    with jax.named_scope(f"jaxglm_{name}"):
        return loop(
            lambda carry: (carry[1] < max_iterations) & should_continue(carry[0]),
            lambda carry: (step(carry[1], carry[0]), carry[1] + 1),
            (state, np.int32(0)),
        )
