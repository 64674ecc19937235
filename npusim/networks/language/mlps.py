"""A block's MLP: dense, or routed to experts, with a shared one beside them."""

from dataclasses import dataclass
from typing import Any

from npusim.networks.language.template import Template
from npusim.networks.layer import Routing
from npusim.networks.operators import operations


@dataclass(frozen=True)
class DenseMlp:
    width: int
    activation: str = "silu"
    gated: bool = True
    has_bias: bool = False
    label = "dense"

    def add(
        self,
        net: Template,
        hidden: int,
        x: int,
        *residual: int,
        routing: Routing | None = None,
        routes: tuple[int, ...] = (),
        role: str = "",
    ) -> int:
        """With a `routing`, it is every expert. `role` goes before its layers' own."""
        rows = routing.chosen if routing else 1

        def linear(name: str, k: int, n: int, *inputs: int, critical: bool) -> int:
            weights, fields = (k + self.has_bias) * n, dict[str, Any]()
            if routing:
                fields = {"m": rows, "output_elements": rows * n, "routing": routing}
                fields |= {
                    "parameters": routing.experts * weights,
                    "weight_elements": 0,
                    "gathered_elements": weights,
                }
            return net.linear(
                role + name, k, n, *inputs, bias=self.has_bias, critical=critical, **fields
            )

        inner = [
            linear(name, hidden, self.width, x, *routes, critical=self.gated and name == "up")
            for name in (("gate", "up") if self.gated else ("up",))
        ]
        smooth = operations("gelu" if "gelu" in self.activation else "silu", 1)
        cost = smooth * (self.activation != "relu") + self.gated  # ReLU is fused
        if cost:
            elements = rows * self.width
            inner = [
                net.vector(
                    role + "activation", "elementwise", elements, *inner, vector_ops=cost * elements
                )
            ]
        return linear("down", self.width, hidden, *inner, *residual, critical=True)


@dataclass(frozen=True)
class Routed:
    routing: Routing
    expert: DenseMlp
    shared: DenseMlp | None = None
    """What every token goes through as well."""
    gates_shared: bool = False
    router_bias: bool = False
    label = "routed"

    def add(self, net: Template, hidden: int, x: int, *residual: int) -> int:
        experts, chosen, _ = self.routing
        router = net.linear("router", hidden, experts + self.gates_shared, x, bias=self.router_bias)
        routes = net.vector("route", "softmax", experts, router)
        parts = [self.expert.add(net, hidden, x, routing=self.routing, routes=(routes,))]
        if self.shared:
            parts.append(self.shared.add(net, hidden, x, role="shared_"))
        return net.vector(
            "combine", "multiply_add", chosen * hidden, *parts, *residual, output_elements=hidden
        )
