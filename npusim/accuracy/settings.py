"""What a stream asks for under `accuracy`. Imports no torch."""

from npusim.spec import Spec


class Accuracy(Spec):
    """Real inference on this chip."""
