"""Draws docs/images/timeline.png: the first example's timeline."""

from io import BytesIO
from pathlib import Path

from PIL import Image

import npusim

_IMAGE = Path(__file__).parents[2] / "docs" / "images" / "timeline.png"


def main() -> None:
    figure = npusim.run("weave").plot_timeline(end="1.7 ms")
    figure.savefig(drawn := BytesIO(), format="png", dpi=150)
    _IMAGE.parent.mkdir(exist_ok=True)
    image = Image.open(drawn).convert("RGB")
    image.quantize(64, Image.Quantize.MAXCOVERAGE).save(_IMAGE, optimize=True)
    print(f"{_IMAGE.name}: {_IMAGE.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
