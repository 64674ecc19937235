"""transformers' mixtures of experts, recorded as routed work in place of how they run.

They run as one grouped kernel that needs the routes' values or, in Llama 4, on every token.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from npusim.networks.graph.builder import Builder, Tensor
from npusim.networks.layer import Layer, Routing

Read = Callable[[torch.Tensor], Tensor]
Write = Callable[[torch.Tensor, Tensor], None]


def route_experts(
    module: nn.Module, net: Builder, read: Read, write: Write, has_values: bool
) -> None:
    """Eager experts that have their weights are left to route the example for real."""
    for path, part in module.named_modules():
        run = partial(_routed, net, read, write)
        if is_llama4_mixture(part):
            run_llama4_experts_with(part, partial(_llama4, partial(run, f"{path}.experts")))
        elif are_stacked_experts(part):
            config: Any = part.config
            if not (has_values and config._experts_implementation == "eager"):
                part.forward = partial(_standard, partial(run, path, part))


def are_stacked_experts(part: nn.Module) -> bool:
    return all(hasattr(part, each) for each in ("is_transposed", "down_proj", "config"))


def is_llama4_mixture(part: nn.Module) -> bool:
    return type(part).__name__ == "Llama4TextMoe"


def run_llama4_experts_with(mixture: nn.Module, run: Callable[..., torch.Tensor]) -> None:
    """`run` takes the mixture, its tokens, and the router's shares and logits."""
    mixture.forward = partial(_llama4_mixture, run, mixture)


def _llama4_mixture(run: Any, part: Any, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    x = x.flatten(0, -2)
    shares, logits = part.router(x)
    return run(part, x, shares, logits) + part.shared_expert(x), logits


def _standard(run: Any, *args: torch.Tensor, **kwargs: torch.Tensor) -> torch.Tensor:
    x, chosen, shares = (*args, *kwargs.values())
    return run(x, shares, chosen.shape[-1])


def _llama4(run: Any, part: Any, x: torch.Tensor, shares: torch.Tensor, _: Any) -> torch.Tensor:
    return run(part.experts, x, shares, part.top_k)


def _routed(
    net: Builder,
    read: Read,
    write: Write,
    path: str,
    part: Any,
    x: torch.Tensor,
    shares: torch.Tensor,
    chosen: int,
) -> torch.Tensor:
    routing, rows = Routing(len(part.down_proj), chosen), x.numel() // x.shape[-1] * chosen

    def linear(name: str, k: int, *inputs: Tensor) -> Tensor:
        kernel, bias = getattr(part, name), getattr(part, f"{name}_bias", None)
        n, own = kernel[0].numel() // k, [kernel] if bias is None else [kernel, bias]
        layer = Layer(f"{path}.{name}", "gemm", rows, n, k, routing=routing)
        layer = layer._replace(gathered_elements=sum(each[0].numel() for each in own))
        return net.add(
            layer, (rows, n), [*inputs, *(read(each)._replace(stored=0) for each in own)]
        )

    is_gated, width = hasattr(part, "gate_up_proj"), part.down_proj[0].numel() // x.shape[-1]
    both = linear("gate_up_proj" if is_gated else "up_proj", x.shape[-1], read(x), read(shares))
    half = net.view((rows, width), both)
    inner = net.apply("silu", f"{path}.activation", half)
    if is_gated:
        inner = net.apply("multiply", f"{path}.activation", inner, half)
    y, result = linear("down_proj", width, inner), torch.zeros_like(x)
    write(
        result, net.apply("multiply_add", f"{path}.combine", y, read(shares), shape=tuple(x.shape))
    )
    return result
