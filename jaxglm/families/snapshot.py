"""A user's scalar function as it is at one moment: its traced program, compared by a digest."""

import inspect
import itertools
import numbers
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from jaxglm.families.captured_state import compute_state_key, is_library_function
from jaxglm.families.jaxprs import JaxprDigest, find_constants
from jaxglm.numerics.precision import eager_context
from jaxglm.runtime.cache_keys import NotPortableError
from jaxglm.runtime.manual_axes import disable_varying_checks

_CACHE_SIZE = 256
# With more optional arguments than this, only the smallest and largest subsets are traced.
_MAX_OPTIONAL_COUNT = 4


class Role(NamedTuple):
    """How jaxglm calls a function."""

    description: str
    # The first argument is passed by position and the others by name.
    has_positional: bool = True
    has_keywords: bool = False
    # Names that are passed even if they have a default value.
    always_passed: tuple[str, ...] = ()
    # Names that are passed to `**kwargs`.
    variadic_names: tuple[str, ...] = ()


class _Program(NamedTuple):
    digest: str
    # A function may branch on the dtype, and `digest` covers float64 only.
    float32_digest: str
    is_portable: bool
    constants: tuple[float, ...]
    # For each dtype and sorted tuple of keywords: a jaxpr, or the exception that tracing raised.
    jaxprs: dict[tuple[str, tuple[str, ...]], Any]


_programs: OrderedDict[Hashable, _Program] = OrderedDict()
_programs_lock = threading.Lock()
# JAX caches the traces of jitted helpers and loop bodies by identity, and by this value.
_trace_epoch, _epochs = jax.make_user_context(None), itertools.count()


def _get_program(key: Hashable) -> _Program | None:
    with _programs_lock:
        if key in _programs:
            _programs.move_to_end(key)
        return _programs.get(key)


def _store_program(key: Hashable, program: _Program) -> None:
    with _programs_lock:
        _programs[key] = program
        if len(_programs) > _CACHE_SIZE:
            _programs.popitem(last=False)


class FunctionSnapshot:
    """Computes what `source` computed when the snapshot was taken, elementwise.

    `digest` is the same for any function with the same program, in any process with one version
    of JAX, unless the program holds a callback.
    """

    def __init__(self, source: Callable[..., jax.Array], role: Role) -> None:
        self.source, self.role = source, role
        self._program: _Program | None = _trace_if_changed(source, role)
        self.digest = self._program.digest
        self._is_verifiable = self._program.is_portable

    @property
    def constants(self) -> tuple[float, ...]:
        return self._load_program().constants

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.source)

    def __call__(self, *args: jax.Array, **keywords: jax.Array) -> jax.Array:
        names = tuple(sorted(keywords))
        values = [*args, *(keywords[name] for name in names)]
        dtype = jnp.result_type(float, *values)
        dtype = dtype if dtype == np.float64 else np.dtype(np.float32)
        jaxpr = self._load_program().jaxprs.get((dtype.name, names))
        if jaxpr is None:
            raise ValueError(
                f"{self.role.description} has too many optional arguments to be called with "
                f"{list(names)}; remove the defaults of those that aux supplies"
            )
        if isinstance(jaxpr, Exception):
            raise jaxpr

        def evaluate_scalar(*scalars: jax.Array) -> jax.Array:
            return jaxpr_as_fun(jaxpr)(*scalars)[0]

        values = [jax.lax.convert_element_type(value, dtype) for value in values]
        is_scalar = not any(value.ndim for value in values)
        # The program was traced outside any `shard_map`, so its constants do not vary by device.
        return disable_varying_checks(
            evaluate_scalar if is_scalar else jnp.vectorize(evaluate_scalar)
        )(*values)

    def get_cache_key(self) -> tuple[Any, ...]:
        """What identifies the function in the cache on disk."""
        if not self._is_verifiable:
            raise NotPortableError(repr(self))
        arguments = self.__signature__.parameters.values()
        signature = [(x.name, x.kind, x.default is x.empty) for x in arguments]
        return self.digest, self._load_program().float32_digest, signature

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FunctionSnapshot) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"FunctionSnapshot({self.source!r})"

    def __getstate__(self) -> dict[str, Any]:
        # A jaxpr cannot be pickled.
        return {"_jax_version": jax.__version__, **self.__dict__, "_program": None}

    def _load_program(self) -> _Program:
        """After unpickling, the cached program, or else a new trace with the same digest."""
        if self._program is None:
            program = _get_program(self.digest) or _trace_if_changed(self.source, self.role)
            is_comparable = self._is_verifiable and self.__dict__["_jax_version"] == jax.__version__
            if is_comparable and program.digest != self.digest:
                raise RuntimeError(
                    f"{self.role.description} of this unpickled fit has changed since the fit, or "
                    "a value that it reads has; restore that value, or fit again"
                )
            self._program = program
        return self._program


def is_immutable(function: Any) -> bool:
    """Whether no change to Python state can alter what `function` computes. True for None."""
    return isinstance(function, FunctionSnapshot | None) or is_library_function(function)


def take_snapshot(function: Any, role: Role) -> Any:
    return function if is_immutable(function) else FunctionSnapshot(function, role)


def _trace_if_changed(function: Callable[..., jax.Array], role: Role) -> _Program:
    # JAX would reuse its own trace of a jitted function.
    if isinstance(function, jax.stages.Wrapped):
        function = getattr(function, "__wrapped__", function)
    state_key = compute_state_key(function)
    if state_key is not None and (program := _get_program((state_key, role))):
        return program
    keyword_sets = _list_keyword_sets(function, role)
    epoch = None if state_key is None else next(_epochs)
    jaxprs, digest = _trace_all(function, role, keyword_sets, "float64", epoch)
    if not (program := _get_program(digest.get_hexdigest())):
        traced = [jaxpr for jaxpr in jaxprs.values() if not isinstance(jaxpr, Exception)]
        constants = tuple(dict.fromkeys(itertools.chain(*map(find_constants, traced))))
        float32_jaxprs, float32_digest = _trace_all(function, role, keyword_sets, "float32", epoch)
        digests = digest.get_hexdigest(), float32_digest.get_hexdigest()
        is_portable = digest.is_portable and float32_digest.is_portable
        program = _Program(*digests, is_portable, constants, jaxprs | float32_jaxprs)
        _store_program(program.digest, program)
    if state_key is not None:
        _store_program((state_key, role), program)
    return program


def _list_keyword_sets(function: Callable[..., jax.Array], role: Role) -> list[tuple[str, ...]]:
    """Each set of keywords that a fit may pass: an argument with a default is optional `aux`."""
    if not role.has_keywords:
        return [()]
    required: set[str] = set()
    optional = []
    for argument in list(inspect.signature(function).parameters.values())[role.has_positional :]:
        if argument.kind is argument.VAR_KEYWORD:
            required.update(role.variadic_names)
        elif argument.kind is argument.VAR_POSITIONAL:
            continue
        elif argument.default is argument.empty or argument.name in role.always_passed:
            required.add(argument.name)
        elif isinstance(argument.default, numbers.Number | np.ndarray | jax.Array | None):
            optional.append(argument.name)
    count = len(optional)
    sizes = range(count + 1) if count <= _MAX_OPTIONAL_COUNT else (0, 1, 2, count)
    subsets = itertools.chain(*(itertools.combinations(optional, size) for size in sizes))
    return [tuple(sorted({*required, *subset})) for subset in subsets]


def _trace_all(
    function: Callable[..., jax.Array],
    role: Role,
    keyword_sets: list[tuple[str, ...]],
    dtype: str,
    epoch: int | None,
) -> tuple[dict[tuple[str, tuple[str, ...]], Any], JaxprDigest]:
    jaxprs, digest = {}, JaxprDigest()
    with eager_context(np.dtype(dtype)), _trace_epoch(epoch):
        for names in keyword_sets:
            digest.add_text(repr((role.has_positional, names)))
            try:
                jaxprs[dtype, names] = _trace(function, role, names, dtype, digest)
            except Exception as error:
                # It is raised if a fit uses this combination of dtype and keywords.
                jaxprs[dtype, names] = error
                digest.add_text(f"{type(error)}{error}")
    return jaxprs, digest


def _trace(
    function: Callable[..., jax.Array],
    role: Role,
    names: tuple[str, ...],
    dtype: str,
    digest: JaxprDigest,
) -> Any:
    def call(*scalars: jax.Array) -> jax.Array:
        split = int(role.has_positional)
        result = jnp.asarray(
            function(*scalars[:split], **dict(zip(names, scalars[split:], strict=True))), dtype
        )
        if result.ndim:
            raise ValueError(
                f"{role.description} must give one number for one observation, not shape "
                f"{result.shape}; pass per-row data through aux"
            )
        return result

    scalars = [jax.ShapeDtypeStruct((), dtype)] * (role.has_positional + len(names))
    try:
        jaxpr = jax.make_jaxpr(call)(*scalars)
        digest.add_jaxpr(jaxpr)
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise TypeError(
            f"JAX cannot trace {role.description}: use jax.numpy and jax.scipy in place of NumPy, "
            "SciPy and math, and jnp.where in place of `if`"
        ) from error
    except jax.errors.UnexpectedTracerError as error:
        raise TypeError(
            f"{role.description} closes over a traced value; name it in params and pass it with "
            "family.fix(), or pass it through aux"
        ) from error
    return jaxpr
