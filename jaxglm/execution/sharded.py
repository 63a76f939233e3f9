"""Run a function on a batch that is sharded over a mesh of devices.

Where only the models are sharded, each device loops over its shard. Where the rows are, the
compiler partitions the work, and turns sums over rows into all-reduces.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.sharding import (
    AbstractMesh,
    AxisType,
    Mesh,
    NamedSharding,
    PartitionSpec,
    reshard,
    use_abstract_mesh,
)

from jaxglm.numerics.precision import is_traced
from jaxglm.runtime import manual_axes

Shape = tuple[int, ...]
# Names of mesh axes.
Axes = tuple[str, ...]


class Placement(NamedTuple):
    """The mesh axes that divide each batch axis, and the rows."""

    mesh: Mesh | AbstractMesh | None
    models: tuple[Axes, ...]
    rows: Axes
    row_count: int
    # Axes that divide nothing. One that is not listed may yet divide a caller's `vmap`.
    idle_axes: Axes = ()
    is_guess: bool = False

    def get_spec(self, leaf: Any) -> PartitionSpec:
        """For an argument or a result. Its first axis as long as the rows is taken for them."""
        batch, core = leaf.shape[: len(self.models)], leaf.shape[len(self.models) :]
        axes = [names if size > 1 else () for names, size in zip(self.models, batch, strict=True)]
        if self.rows and self.row_count in core:
            axes += [()] * core.index(self.row_count) + [self.rows]
        return PartitionSpec(*(names or None for names in axes))

    def get_local_shape(self, shape: Shape) -> Shape:
        pairs = zip(shape, self.models, strict=True)
        return tuple(size // _count_devices(self.mesh, names) for size, names in pairs)


def find_placement(
    tree: Any, shape: Shape, row_count: int, inner: Placement | None = None
) -> Placement:
    """A batch's sharding. Where its arrays disagree, the others are resharded to the largest's.

    `inner` is the placement of the same batch before a `vmap` gave it a new first axis.
    """
    leaves = sorted(jax.tree.leaves(tree), key=lambda leaf: -leaf.size)
    sharded_leaves = [(leaf, sharding) for leaf in leaves if (sharding := _get_sharding(leaf))]
    models: list[Axes] = [()] * len(shape)
    if not sharded_leaves:
        return Placement(None, tuple(models), (), row_count)
    meshes = [sharding.mesh for _, sharding in sharded_leaves]
    mesh = next((mesh for mesh in meshes if isinstance(mesh, Mesh)), meshes[0])
    rows: Axes = ()
    if inner and inner.mesh and not inner.is_guess:
        mesh, models, rows = inner.mesh, [(), *inner.models], inner.rows
    for leaf, sharding in sharded_leaves:
        for axis, names in enumerate(_list_axes(sharding.spec)):
            if leaf.shape[axis] == 1 or set(names) & set(sum(models, rows)):
                continue
            if axis < len(shape):
                models[axis] = models[axis] or names
            elif leaf.shape[axis] == row_count:
                rows = rows or names
    placement = Placement(mesh, tuple(models), rows, row_count)
    unclaimed = tuple(name for name in _get_nonmanual_axes(mesh) if name not in sum(models, rows))
    if not is_traced(tree):
        return placement._replace(idle_axes=unclaimed)
    auto_axes = tuple(name for name in unclaimed if name in _get_abstract(mesh).auto_axes)
    return (
        _guess_placement(placement, shape, leaves[0].shape, auto_axes) if auto_axes else placement
    )


def _guess_placement(
    placement: Placement, shape: Shape, largest: Shape, auto_axes: Axes
) -> Placement:
    """A tracer hides its automatic axes. Assign them to the largest array's batch axes."""
    varying = [axis for axis in range(len(shape)) if largest[axis] > 1]
    mesh, models = placement.mesh, list(placement.models)
    for name in auto_axes:
        if divisible := [
            i for i in varying if shape[i] % _count_devices(mesh, (*models[i], name)) == 0
        ]:
            models[min(divisible, key=lambda axis: len(models[axis]))] += (name,)
    idle = tuple(x for x in auto_axes if x not in sum(models, ())) if any(models) else ()
    return placement._replace(models=tuple(models), idle_axes=idle, is_guess=True)


def _get_sharding(leaf: Any) -> NamedSharding | None:
    """None unless the leaf is on a mesh with an axis that the caller has not made manual."""
    if not isinstance(leaf, jax.Array):
        return None
    sharding = jax.typeof(leaf).sharding if isinstance(leaf, jax.core.Tracer) else leaf.sharding
    return (
        sharding
        if isinstance(sharding, NamedSharding) and _get_nonmanual_axes(sharding.mesh)
        else None
    )


def _get_abstract(mesh: Mesh | AbstractMesh) -> AbstractMesh:
    return mesh.abstract_mesh if isinstance(mesh, Mesh) else mesh


def _get_nonmanual_axes(mesh: Mesh | AbstractMesh) -> Axes:
    return tuple(name for name in mesh.axis_names if name not in _get_abstract(mesh).manual_axes)


def _count_devices(mesh: Any, names: Axes) -> int:
    return math.prod(mesh.shape[name] for name in names)


def run_on_mesh(
    function: Callable[..., Any], placement: Placement, shape: Shape, tree: Any, *common: Any
) -> Any:
    """`function(shape, tree, *common)` on each device's part of the batch, which it then keeps."""
    local_shape = placement.get_local_shape(shape)
    local = manual_axes.disable_varying_checks(functools.partial(function, local_shape))
    is_divided = any(placement.models) or placement.rows
    if placement.mesh is None or not (is_divided or placement.idle_axes or placement.is_guess):
        return local(tree, *common)
    is_independent = not placement.rows and (is_divided or placement.idle_axes)
    run = _run_independently if is_independent else _run_in_lockstep
    mesh = _get_abstract(placement.mesh)
    explicit = mesh.explicit_axes
    # The solver cannot name a sharding for each of its arrays, as explicit axes would require.
    automatic = mesh.update_axis_types(dict.fromkeys(explicit, AxisType.Auto))
    with use_abstract_mesh(automatic):
        args = reshard((tree, *common), PartitionSpec()) if explicit else (tree, *common)
        result = run(local, placement, *args)
    if not explicit:
        return result
    with use_abstract_mesh(mesh):
        specs = jax.tree.map(lambda x: _restrict_spec(explicit, placement.get_spec(x)), result)
        return jax.tree.map(reshard, result, specs)


def _run_independently(
    function: Callable[..., Any], placement: Placement, tree: Any, *common: Any
) -> Any:
    """Each device runs its loops independently, without communication."""
    return jax.shard_map(
        function,
        in_specs=(jax.tree.map(placement.get_spec, tree), *[PartitionSpec()] * len(common)),
        out_specs=PartitionSpec(*(names or None for names in placement.models)),
        axis_names=set(sum(placement.models, placement.idle_axes)),
        check_vma=False,
    )(tree, *common)


def _run_in_lockstep(
    function: Callable[..., Any], placement: Placement, tree: Any, *common: Any
) -> Any:
    """All devices take the same steps: a collective in a loop that some had exited would hang."""
    if placement.rows:
        tree = lax.with_sharding_constraint(tree, jax.tree.map(placement.get_spec, tree))
    for axis, names in enumerate(placement.models):
        if names:
            function = functools.partial(
                _vmap_shards, function, axis, _count_devices(placement.mesh, names)
            )
    return function(tree, *common)


def _vmap_shards(
    function: Callable[..., Any], axis: int, count: int, tree: Any, *common: Any
) -> Any:
    def split(x: jax.Array) -> jax.Array:
        before, (size, *after) = x.shape[:axis], x.shape[axis:]
        return x.reshape(*before, count, size // count, *after) if size > 1 else x

    axes = jax.tree.map(lambda x: axis if x.shape[axis] > 1 else None, tree)
    result = jax.vmap(lambda part: function(part, *common), (axes,), axis)(
        jax.tree.map(split, tree)
    )
    return jax.tree.map(lambda x: lax.collapse(x, axis, axis + 2), result)


def _restrict_spec(retained: Axes, spec: PartitionSpec) -> PartitionSpec:
    return PartitionSpec(
        *(tuple(n for n in names if n in retained) or None for names in _list_axes(spec))
    )


def _list_axes(spec: PartitionSpec) -> list[Axes]:
    return [(entry,) if isinstance(entry, str) else entry or () for entry in spec]


def index_sharded(leaf: Any, key: tuple[Any, ...]) -> Any:
    """`leaf[key]` for integer arrays on the first axes. Explicit axes need an output sharding."""
    sharding = _get_sharding(leaf)
    if sharding is None or not _get_abstract(sharding.mesh).explicit_axes:
        return leaf[(*key, ...)]
    if not leaf.size:
        return jax.numpy.zeros(np.shape(key[0]) + leaf.shape[len(key) :], leaf.dtype)
    retained = jax.typeof(leaf).sharding.spec[len(key) :]
    spec = PartitionSpec(*[None] * np.ndim(key[0]), *retained)
    return leaf.at[key].get(out_sharding=NamedSharding(sharding.mesh, spec))
