"""Which layers' outputs can stay in their new order, because their readers' weights follow it."""

from collections import defaultdict

from npusim.networks.layer import Layer, Network


def foldable_layers(network: Network) -> set[str]:
    """Those read only by plain convolutions and GEMMs, directly or through a pooling."""
    layers, readers = network.layers, defaultdict(list)
    for position, layer in enumerate(layers):
        for source in layer.inputs:
            readers[source].append(position)

    def follows(position: int, channels: int) -> bool:
        return bool(readers[position]) and all(takes(each, channels) for each in readers[position])

    def takes(position: int, channels: int) -> bool:
        layer = layers[position]
        if not _has_one_input(layer):
            return False
        if layer.kind in ("conv", "gemm"):
            return layer.groups == 1 and layer.k % channels == 0
        return layer.kind == "vector" and layer.window is not None and follows(position, channels)

    return {
        layer.name
        for position, layer in enumerate(layers)
        if layer.on_array and _has_one_input(layer) and follows(position, layer.n)
    }


def _has_one_input(layer: Layer) -> bool:
    """A second one is a fused residual or a concatenation, whose channels have their own order."""
    return len(layer.inputs) + bool(layer.external_elements) <= 1
