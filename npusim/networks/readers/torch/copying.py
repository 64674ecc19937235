"""Copies a user's module, whatever it holds."""

import copy
import gc
from collections.abc import Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import nn


def copy_module(module: nn.Module, swaps: Mapping[int, Any]) -> nn.Module:
    """`swaps` stand in for the objects of those ids. What can't be copied, such as a lock or an
    open file, is shared with the original."""
    try:
        return copy.deepcopy(module, dict(swaps))
    except Exception:  # each class refuses in its own way
        return copy.deepcopy(module, _stand_ins(module) | dict(swaps))


def _stand_ins(module: nn.Module) -> dict[int, Any]:
    found: dict[int, Any] = {}
    seen: dict[int, Any] = {}  # it holds them too, so that no id is used twice
    waiting: list[Any] = [module]
    while waiting:
        held = waiting.pop()
        if id(held) in seen or isinstance(held, type | FunctionType | CodeType):
            continue
        seen[id(held)] = held
        if isinstance(held, torch.Tensor):
            if not held.is_leaf:  # such as the weight that `weight_norm` computes
                found[id(held)] = held.detach().clone()
        elif _is_copied(held):
            waiting += gc.get_referents(held)
        else:
            found[id(held)] = held
    return found


def _is_copied(held: Any) -> bool:
    """By itself, whatever it holds."""
    if isinstance(held, ModuleType):
        return False
    try:
        return hasattr(type(held), "__deepcopy__") or bool(held.__reduce_ex__(4))
    except Exception:
        return False
