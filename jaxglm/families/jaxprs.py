"""Detach a jaxpr from mutable Python state, and compute a digest of it."""

import hashlib
import itertools
import os
import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

# JAX traces a custom_jvp rule on first use. A user's rules are traced at once, to this order: the
# second derivative of a standard error needs the fourth of the log-likelihood.
_JVP_ORDER = 4
_JAX_DIRECTORY = os.path.dirname(jax.__file__) + os.sep
_PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__)) + os.sep
_IGNORED_PARAMETERS = frozenset({"name", "jvp_jaxpr_fun", "ctx_mesh"})
_COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})
_ADDRESS = re.compile(r"0x[0-9a-f]{6,}")


class JaxprDigest:
    """SHA-256 of the primitives, parameters, constants and JVP rules of the jaxprs added to it.

    Adding a jaxpr also replaces its NumPy constants with copies and traces its JVP rules.
    """

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        # False if a parameter, such as a callback, is identified by its address in this process.
        self.is_portable = True

    def get_hexdigest(self) -> str:
        return self._hash.hexdigest()

    def add_text(self, text: str) -> None:
        self.is_portable &= not _ADDRESS.search(text)
        self._hash.update(text.encode() + b"\0")

    def add_jaxpr(self, jaxpr: Any, jvp_order: int = _JVP_ORDER) -> None:
        self._add_constants(getattr(jaxpr, "consts", []))
        jaxpr, indices = getattr(jaxpr, "jaxpr", jaxpr), {}  # type: ignore[var-annotated]

        def add_atoms(atoms: Any) -> None:
            for atom in atoms:
                if isinstance(atom, Literal):
                    atom.val = self._add_constant(atom.val)
                else:
                    self.add_text(f"{indices.setdefault(atom, len(indices))}:{atom.aval}")

        add_atoms([*jaxpr.constvars, *jaxpr.invars])
        for equation in jaxpr.eqns:
            self.add_text(equation.primitive.name)
            add_atoms([*equation.invars, *equation.outvars])
            for name in sorted(equation.params.keys() - _IGNORED_PARAMETERS):
                self.add_text(name)
                self._add_parameter(equation.params[name], jvp_order)
            if "jvp_jaxpr_fun" in equation.params:
                self._add_jvp_rule(equation, jvp_order)
        add_atoms(jaxpr.outvars)

    def _add_constant(self, value: Any) -> Any:
        """Returns an equal value that shares no memory with a NumPy array of the caller's."""
        if isinstance(value, jax.core.Tracer):
            raise jax.errors.UnexpectedTracerError("the function closes over a traced value")
        array = np.asarray(value)
        self.add_text(f"{array.dtype}{array.shape}")
        self._hash.update(array.tobytes())
        return value if isinstance(value, jax.Array | int | float | np.generic) else array.copy()

    def _add_constants(self, constants: Any) -> None:
        copies = [self._add_constant(value) for value in constants]
        if isinstance(constants, list):
            constants[:] = copies

    def _add_parameter(self, value: Any, jvp_order: int) -> None:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            self.add_jaxpr(value, jvp_order)
        elif type(value) in (tuple, list):
            for entry in value:
                self._add_parameter(entry, jvp_order)
        else:
            # The repr of a callback wrapper need not identify the function.
            self.add_text(f"{value!r}{id(value):#x}" if callable(value) else repr(value))

    def _add_jvp_rule(self, equation: JaxprEqn, jvp_order: int) -> None:
        rule = equation.params["jvp_jaxpr_fun"]
        rule_file = rule.debug_info.func_filename or ""
        primal_file = equation.params["call_jaxpr"].jaxpr.debug_info.func_filename or ""
        # `defjvps` wraps a rule of any origin in a function of JAX's.
        origin = primal_file if rule_file.endswith("custom_derivatives.py") else rule_file
        if origin.startswith(_PACKAGE_DIRECTORY) or (
            origin is rule_file and origin.startswith(_JAX_DIRECTORY)
        ):
            self.add_text(rule.debug_info.func_name)
            return
        if jvp_order == 0:
            return
        count = len(equation.invars) - equation.params["num_consts"]
        choices = (False, True) if equation.params["symbolic_zeros"] else (False,)
        for is_zero in itertools.product(choices, repeat=count):
            if all(is_zero):
                continue
            try:
                jaxpr, constants, _ = rule.call_wrapped(*is_zero)
            except Exception:
                # A rule may reject a tangent or an order that no fit requests. If one does, JAX
                # traces the rule again and raises then.
                continue
            self._add_constants(constants)
            self.add_jaxpr(jaxpr, jvp_order - 1)


def find_constants(jaxpr: Any) -> tuple[float, ...]:
    """The finite constants of a jaxpr, with the operands of its comparisons first."""
    ranked = sorted(_iterate_constants(jaxpr), key=lambda entry: entry[0])
    return tuple(dict.fromkeys(value for _, value in ranked if np.isfinite(value)))


def _iterate_constants(jaxpr: Any) -> Iterator[tuple[int, float]]:
    for array in getattr(jaxpr, "consts", []):
        yield from ((1, float(value)) for value in np.ravel(array)[:8])
    for equation in getattr(jaxpr, "jaxpr", jaxpr).eqns:
        rank = 0 if equation.primitive.name in _COMPARISONS else 2
        for atom in equation.invars:
            if isinstance(atom, Literal):
                yield from ((rank, float(value)) for value in np.ravel(atom.val)[:8])
        for value in equation.params.values():
            for entry in value if type(value) is tuple else (value,):
                if isinstance(entry, Jaxpr | ClosedJaxpr):
                    yield from _iterate_constants(entry)
