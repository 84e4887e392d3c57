"""Decorators that make rules and ops of functions."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

from lowbit._lowbit import Node, Patch, Refusal, Rule, TensorType, register_op

Kernel = TypeVar("Kernel", bound=Callable[..., Any])
RuleFunction = Callable[[Node], Patch | Refusal | None]


def rule(
    *ops: str,
    name: str | None = None,
    exactness: Literal["exact", "real", "lossy"] = "real",
    stage: Literal["prepare", "recognize", "lower", "fuse", "adapt", "finish"] = "lower",
) -> Callable[[RuleFunction], Rule]:
    """Makes a rule of a function that reads a node and returns a Patch, a Refusal or None.

    It is tried at the nodes of `ops`, or at all but constants if there are none. Its name is the
    function's, with hyphens. `stage` says when `lower` runs it.
    """
    if not all(isinstance(op, str) for op in ops):
        raise TypeError("rule takes the names of ops, as in @lowbit.rule('relu')")

    def decorate(function: RuleFunction) -> Rule:
        return Rule(function, ops, name or function.__name__.replace("_", "-"), exactness, stage)

    return decorate


def op(
    *,
    infer: Callable[..., TensorType | Sequence[TensorType]],
    name: str | None = None,
    onnx: tuple[str, str] | None = None,
) -> Callable[[Kernel], Kernel]:
    """Registers a NumPy function as an op, in place of any earlier one of that name.

    Its keyword-only parameters are the op's attributes, and their defaults give their types.
    `infer` takes the same arguments with a TensorType for each array, and returns the type of each
    result. `onnx` is the domain and the type under which ONNX files hold the op.
    """

    def decorate(kernel: Kernel) -> Kernel:
        parameters = inspect.signature(kernel).parameters.values()
        defaults = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}
        for attribute, default in defaults.items():
            if default is inspect.Parameter.empty:
                raise TypeError(f"the attribute {attribute} needs a default, to give its type")
        register_op(name or kernel.__name__, infer, kernel, defaults, onnx)
        return kernel

    return decorate
