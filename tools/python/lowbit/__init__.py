"""Finds the integer graph inside a fake-quantized neural network.

Wherever a function takes a model, it takes a path, the bytes of an ONNX file, an
`onnx.ModelProto` or a `Model`.
"""

from lowbit._lowbit import (
    CheckFailed,
    IntegerAudit,
    Layer,
    LayerCheck,
    Lowering,
    Model,
    Node,
    OutputAgreement,
    Sums,
    UnknownOp,
    Value,
    Verification,
    explain,
    fold,
    load,
    lower,
    run,
    save,
    verify,
)
from lowbit._lowbit import __version__ as __version__

__all__ = [
    "CheckFailed",
    "IntegerAudit",
    "Layer",
    "LayerCheck",
    "Lowering",
    "Model",
    "Node",
    "OutputAgreement",
    "Sums",
    "UnknownOp",
    "Value",
    "Verification",
    "explain",
    "fold",
    "load",
    "lower",
    "run",
    "save",
    "verify",
]
