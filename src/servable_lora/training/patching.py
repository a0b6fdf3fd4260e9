"""Wrap methods of objects that offer no hook. No class is changed."""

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
    """Return the trainer that fired the current event. Callbacks do not receive it, so it is taken from the stack."""
    frame = inspect.currentframe()
    while frame is not None:
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        if is_method:
            owner = frame.f_locals.get("self")
            if isinstance(owner, transformers.Trainer):
                return cast(Trainer, owner)
        frame = frame.f_back
    raise LookupError("the callback was not called by a transformers Trainer")


def wrap_method(owner: object, name: str, around: Callable[[Callable[..., Any], Call], Any]) -> None:
    """Route `owner.name(...)` through `around(original, call)`, in place of any earlier wrapping of ours.

    A copy of `owner`, including one made by pickling, gets the plain method.
    """
    original = without_wrapping(owner, name)
    signature = inspect.signature(original)

    def unwrapped(self: Any) -> Any:  # `copy.deepcopy` binds `method` to the copy
        if self is owner:
            return original
        return types.MethodType(getattr(type(self), name), self)

    @functools.wraps(getattr(type(owner), name))
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self is owner:
            return around(original, signature.bind(*args, **kwargs))
        return unwrapped(self)(*args, **kwargs)

    vars(method).update(servable_wrapper=method, unwrapped=unwrapped)
    vars(owner)[name] = types.MethodType(method, owner)


def without_wrapping(owner: object, name: str) -> Any:
    """Return the method as it was before `wrap_method`."""
    method = getattr(owner, name)
    function = getattr(method, "__func__", method)
    marks = getattr(function, "__dict__", {})
    is_ours = marks.get("servable_wrapper") is function  # a decorator copies attributes, but not identity
    if is_ours:
        return marks["unwrapped"](owner)
    return method


def argument(call: Call, name: str, default: Any = None) -> Any:
    """Return an argument by name, whether the function names it or collects it in `**kwargs`."""
    return call.arguments.get(name, call.kwargs.get(name, default))


def invoke(function: Callable[..., Any], call: Call, **changes: Any) -> Any:
    """Make the call, with some arguments replaced or added."""
    named = {name: value for name, value in changes.items() if name in call.signature.parameters}
    extra = {name: value for name, value in changes.items() if name not in named}
    changed = Call(call.signature, {**call.arguments, **named})
    kwargs = {**changed.kwargs, **extra}
    return function(*changed.args, **kwargs)


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Replace an attribute of one object until the `with` block ends."""
    attributes = vars(owner)
    had_attribute = name in attributes
    previous = attributes.get(name)
    attributes[name] = value
    try:
        yield
    finally:
        attributes.pop(name, None)
        if had_attribute:
            attributes[name] = previous
