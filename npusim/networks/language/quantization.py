"""The formats that a quantized checkpoint has for most of its layers."""

from typing import Any, NamedTuple

from npusim.hardware.formats import FormatName, Formats, LayerFormats, is_microscaled

WIDE = LayerFormats("bf16")


class Quantization(NamedTuple):
    usual: LayerFormats
    """The weights that most of the quantized layers have, and likewise their inputs."""
    kv: FormatName | None = None

    @property
    def formats(self) -> Formats:
        """Only a product's inputs are cut into blocks, so between layers those stay wide."""
        weights, inputs, group_size, zero_points = self.usual
        given: dict[str, Any] = {"weights": weights}
        if group_size:
            given |= {"group_size": group_size, "zero_points": zero_points}
        if inputs:
            given |= {"activations": "bf16" if is_microscaled(inputs) else inputs, "kv": "bf16"}
        return Formats.model_validate(given | ({"kv": self.kv} if self.kv else {}))

    def of(self, own: LayerFormats, given: Formats | None = None) -> LayerFormats | None:
        """A layer's, as far as they are neither the model's nor replaced by a stream's."""
        asked, usual = given.model_dump(exclude_unset=True) if given else {}, self.usual
        inputs = own.activations or ("bf16" if usual.activations else None)
        if asked.get("activations", usual.activations) != usual.activations:
            inputs = None
        is_usual = own._replace(activations=None) == usual._replace(activations=None)
        if is_usual or asked.get("weights", usual.weights) != usual.weights:
            return LayerFormats(None, inputs) if inputs else None
        return own._replace(activations=inputs)
