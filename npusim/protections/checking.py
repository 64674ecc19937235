"""What Ranger and FT2 have in common: their options, and the cost of a pass over an output."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from npusim.base.spec import Positive
from npusim.base.units import to_ps
from npusim.compiler.plan import LayerPlan, Purpose, Target
from npusim.compiler.protection import Precedence, Protection
from npusim.hardware.formats import size_bytes
from npusim.networks.operators import operations

FIND_RANGE = operations("reduce", 2)
"""Lane operations for each element: a minimum and a maximum."""
RESTRICT = operations("clip", 1) + operations("elementwise", 1)
"""The same to clip it, and to replace a NaN."""
Scale = Annotated[Positive, Field(ge=1, le=10**6)]


class OutputCheck(Protection):
    """Goes over each guarded layer's output on the vector engine."""

    precedence: ClassVar[Precedence] = Precedence.CHECK

    fused: bool = False
    """The array checks its results as they leave, which costs energy but no time."""

    def scanned(
        self, plan: LayerPlan, target: Target, per_element: int, writes: bool = False
    ) -> LayerPlan:
        elements = plan.layer.output_elements
        sram_bytes = size_bytes(elements * (1 + writes), target.formats.activations)
        step = target.vector_step(per_element * elements, sram_bytes, Purpose.CHECK)
        if self.fused:
            *earlier, last = plan.steps
            last = last._replace(arithmetic_j=last.arithmetic_j + step.arithmetic_j)
            return plan._replace(steps=(*earlier, last))
        step = step._replace(duration_ps=step.duration_ps + to_ps(target.npu.launch))
        return plan._replace(steps=(*plan.steps, step))


class BoundsCheck(OutputCheck):
    """Holds outputs between bounds."""

    action: Literal["clip", "zero"] = "clip"
    """What a value out of range becomes: its bound, or 0. NaN always becomes 0."""
