"""A function of each member, in groups of a size that suits a CPU."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var
from jaxtyping import PyTree

CACHE_ENTRIES = 2**19  # of the largest activation, over the members that run together


def map_members(function: Callable[[PyTree], PyTree], members: PyTree) -> PyTree:
    """`vmap(function)(members)`, a few members at a time once their activations are large.

    All at once, they would fall out of a CPU's cache, and memory would grow with their number.
    What does not depend on the member still runs once.
    """
    stacked = jax.tree.leaves(members)
    one = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), members)
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(one)
    program, varying = closed.jaxpr, set(closed.jaxpr.invars)
    common: list[JaxprEqn] = []
    own: list[JaxprEqn] = []
    for equation in program.eqns:
        differs = not varying.isdisjoint(_variables(equation.invars))
        (own if differs else common).append(equation)
        varying.update(equation.outvars if differs else ())

    read = [*(v for equation in own for v in equation.invars), *program.outvars]
    passed = [v for v in dict.fromkeys(_variables(read)) if v not in varying]
    values = _run(program, common, program.constvars, passed, closed.consts)

    def member(leaves: Sequence[Any]) -> list[Any]:
        inputs = [*passed, *program.invars]
        return _run(program, own, inputs, program.outvars, [*values, *leaves])

    # While a shared weight is the larger, it pays to read it once for several members.
    room, count = max(CACHE_ENTRIES, _largest(passed)), len(stacked[0])
    most = min(room // _largest(varying - set(program.invars)), count)
    # A remainder would compile the model a second time.
    together = next((n for n in range(most, 1, -1) if count % n == 0), None)
    if count in (1, together):
        outputs = jax.vmap(member)(stacked)
    else:
        outputs = jax.lax.map(member, stacked, batch_size=together)
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def _largest(variables: Iterable[Var]) -> int:
    return max([1, *(getattr(variable.aval, "size", 1) for variable in variables)])


def _variables(atoms: Sequence[Any]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def _run(program: Jaxpr, equations: list, inputs: Any, outputs: Any, values: Any) -> list[Any]:
    names = program.debug_info.with_unknown_names()
    part = Jaxpr([], inputs, outputs, equations, program.effects, names)
    return jax.core.eval_jaxpr(part, [], *values)
