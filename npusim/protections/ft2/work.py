"""FT2's vector tasks."""

from typing import ClassVar

from npusim.base.errors import InputError
from npusim.compiler.hooks import Numerics
from npusim.compiler.plan import LayerPlan, Target
from npusim.compiler.protection import Evaluator
from npusim.networks.language.decoder import Decoder
from npusim.networks.layer import Layer
from npusim.networks.model import Model
from npusim.protections.checking import FIND_RANGE, RESTRICT, BoundsCheck, Scale


class Ft2(BoundsCheck):
    """Takes bounds from the first token, and holds later tokens' critical layers to them.

    Sun et al., HPDC 2025. Unless `layers` names others, it guards the linear layers that no
    scaling or activation follows.
    """

    kind: str = "ft2"
    ignores_timing: ClassVar[bool] = True
    scale: Scale = 2
    """The bounds are the first token's least and greatest outputs, times this."""

    def prepare(self, model: Model, target: Target, evaluator: Evaluator | None) -> "Ft2":
        if not isinstance(model, Decoder):
            raise InputError(
                f"ft2 takes its bounds from a language model's first token, and {model.name} "
                "generates none; use ranger or ft2-plus"
            )
        if self.phase == "prompt":
            cause = "ft2 only records during the prompt pass; ft2-plus can guard it"
            raise InputError(cause, key=("phase",))
        if not (self.layers or model.shape.critical_roles):
            raise InputError(
                f"name the layers of {model.name} that ft2 is to guard", key=("layers",)
            )
        return self if self.layers else self.changed(layers=model.shape.critical_roles)

    def covers(self, layer: Layer, decoding: bool = False) -> bool:
        """Guarding later tokens always takes recording in the prompt pass."""
        return super().covers(layer, decoding=True)

    def rewrite(self, plan: LayerPlan, target: Target, decoding: bool) -> LayerPlan:
        return self.scanned(plan, target, RESTRICT if decoding else FIND_RANGE, writes=decoding)

    def numerics(self) -> Numerics:
        from npusim.protections.ft2.numerics import FirstTokenBounds

        return FirstTokenBounds(self.action, self.scale)
