"""Has transformers' mixtures multiply only the chosen experts, in operators that a walk sees."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from npusim.networks.readers.torch.experts import (
    are_stacked_experts,
    is_llama4_mixture,
    run_llama4_experts_with,
)


def open_experts(module: nn.Module) -> None:
    """They otherwise run as one opaque kernel or, in Llama 4, on every token."""
    part: Any
    for part in module.modules():
        if is_llama4_mixture(part):
            run_llama4_experts_with(part, _chosen_experts)
            part.experts.forward = partial(_llama4_experts, part.experts)
            part.experts.is_transposed = True  # as other families' experts say of their weights
        elif are_stacked_experts(part):
            part.config._experts_implementation = "eager"


def _chosen_experts(mixture: Any, x: Tensor, shares: Tensor, logits: Tensor) -> Any:
    return mixture.experts(x, logits.topk(mixture.top_k).indices, shares)


def _llama4_experts(part: Any, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """The router's share scales an expert's input, and not its output."""
    result = torch.zeros_like(x)
    for expert in sorted(set(chosen.flatten().tolist())):
        (tokens,) = torch.where((chosen == expert).any(1))
        fed = x[tokens] * shares[tokens, expert, None]
        gate, up = (fed @ part.gate_up_proj[expert]).chunk(2, -1)
        result.index_add_(0, tokens, (up * part.act_fn(gate)) @ part.down_proj[expert])
    return result
