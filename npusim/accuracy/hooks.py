"""The types that a user's protection needs to act on real values. Imports no torch."""

from npusim.compiler.hooks import NO_ERRORS, STORED, Errors, Flips, LayerRun, Numerics, Requests
from npusim.compiler.protection import Evaluator

__all__ = [
    "NO_ERRORS",
    "STORED",
    "Errors",
    "Evaluator",
    "Flips",
    "LayerRun",
    "Numerics",
    "Requests",
]
