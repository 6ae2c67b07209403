"""How an operation that is written for terms serves a Jacobian with an annex too."""

from collections.abc import Callable
from functools import update_wrapper
from typing import Any, Generic, ParamSpec, TypeVar

from sparselap.sparsity.jacobian import Annex, Jacobian

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")
Case = TypeVar("Case", bound=Callable[..., Any])


class Operation(Generic[Arguments, Returned]):
    """Decorates a function of Jacobians that are terms alone. If an argument has an annex, the
    call goes to the `case` for that kind of annex, in `annex/`."""

    def __init__(self, on_terms: Callable[Arguments, Returned]) -> None:
        update_wrapper(self, on_terms)
        self._on_terms = on_terms
        self.cases: dict[type[Annex], Callable[..., Returned]] = {}

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        given = (x for arg in args for x in (arg if isinstance(arg, list | tuple) else [arg]))
        kinds = {type(x._annex) for x in given if isinstance(x, Jacobian) and x._annex is not None}
        if not kinds:
            return self._on_terms(*args, **kwargs)
        return self.cases[max(kinds, key=lambda kind: kind.precedence)](*args, **kwargs)

    def case(self, kind: type[Annex]) -> Callable[[Case], Case]:
        def register(fn: Case) -> Case:
            self.cases[kind] = fn
            return fn

        return register
