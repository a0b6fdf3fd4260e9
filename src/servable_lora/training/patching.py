"""Wrapping methods of objects that offer no hook. No class is changed."""

import functools
import inspect
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import transformers

from servable_lora.training.upstream import Trainer

Call = inspect.BoundArguments


def calling_trainer() -> Trainer:
    """The trainer that fired the current event. Callbacks are not handed it, so it is taken from the stack."""
    frame = inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        if code.co_varnames[:1] == ("self",) and isinstance(owner := frame.f_locals.get("self"), transformers.Trainer):
            return cast(Trainer, owner)
        frame = frame.f_back
    raise LookupError("the callback was not called by a transformers Trainer")


def wrap_method(owner: object, name: str, around: Callable[[Callable[..., Any], Call], Any]) -> None:
    """Route `owner.name(...)` through `around(original, call)`, in place of any earlier wrapping of ours.

    A copy or an unpickled twin of `owner` gets the plain method.
    """
    original = without_wrapping(owner, name)
    signature = inspect.signature(original)

    def unwrapped(self: Any) -> Any:  # `copy.deepcopy` binds `method` to the copy
        return original if self is owner else types.MethodType(getattr(type(self), name), self)

    @functools.wraps(getattr(type(owner), name))
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return around(original, signature.bind(*args, **kwargs)) if self is owner else unwrapped(self)(*args, **kwargs)

    vars(method).update(servable_wrapper=method, unwrapped=unwrapped)
    vars(owner)[name] = types.MethodType(method, owner)


def without_wrapping(owner: object, name: str) -> Any:
    """The method as it was before `wrap_method`."""
    method = getattr(owner, name)
    function = getattr(method, "__func__", method)
    marks = getattr(function, "__dict__", {})
    is_ours = marks.get("servable_wrapper") is function  # a decorator copies attributes, but not identity
    return marks["unwrapped"](owner) if is_ours else method


def argument(call: Call, name: str, default: Any = None) -> Any:
    """An argument by name, whether the function names it or collects it in `**kwargs`."""
    return call.arguments.get(name, call.kwargs.get(name, default))


def invoke(function: Callable[..., Any], call: Call, **changes: Any) -> Any:
    """Make the call, with some arguments replaced or added."""
    named = {name: value for name, value in changes.items() if name in call.signature.parameters}
    changed = Call(call.signature, {**call.arguments, **named})
    return function(*changed.args, **{**changed.kwargs, **{k: v for k, v in changes.items() if k not in named}})


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Give one object another attribute for a while."""
    own = vars(owner)
    previous = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        own.pop(name, None)
        own.update(previous)
