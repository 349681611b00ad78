"""The values inside a model that a caller may ask for, and executors that return them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from quantlab.mil.program import Function
from quantlab.mil.values import ValueType
from quantlab.runtime.executor import Executor
from quantlab.support.errors import InputError, nearest


def named_values(functions: Sequence[Function]) -> dict[str, ValueType]:
    """The inputs, and the results of ops outside loops and branches, in the order that they run.

    A name that two stages of a pipeline each give to a value of their own stands for neither.
    """
    made = Counter(name for f in functions for op in f.block.ops for name in op.outputs)
    found: dict[str, ValueType] = {}
    for function in functions:
        own = (pair for op in function.block.ops for pair in op.outputs.items())
        found |= {**function.inputs, **dict(own)}
    passed = {name for function in functions for name in function.block.outputs}
    made.update({name for function in functions for name in function.inputs} - passed)
    return {name: own for name, own in found.items() if own.kind != "state" and made[name] == 1}


def check_names(
    names: Sequence[str], known: Mapping[str, ValueType], functions: Sequence[Function]
) -> None:
    for name in (name for name in names if name not in known):
        types = [f.types[name] for f in functions if name in f.types]
        if not types:
            raise InputError(
                f"the model has no value '{name}'; did you mean '{nearest(name, known)}'? "
                "`model.values` has all their names."
            )
        if types[0].kind == "state":
            raise InputError(f"'{name}' is a state; read it with state.read_state().")
        if types[1:]:
            raise InputError(f"several stages have a value '{name}'; load one, by `function`.")
        raise InputError(
            f"'{name}' lies inside a loop or a branch, so it has no one value; ask for a result "
            "of that op."
        )


def also_returning(executor: Executor, names: Sequence[str]) -> Executor:
    """It shares the executor's decoded constants."""
    function = executor.function
    made = {name for op in function.block.ops for name in op.outputs}
    more = [n for n in names if n in made and n not in function.block.outputs]
    if not more:
        return executor
    block = replace(function.block, outputs=(*function.block.outputs, *more))
    return Executor(replace(function, block=block), executor.device, executor.precision, executor)
