"""Draws docs/images/timeline.png: the first example's timeline."""

from pathlib import Path

import npusim

if __name__ == "__main__":
    image = Path(__file__).parents[2] / "docs" / "images" / "timeline.png"
    npusim.run("weave").plot_timeline(end="1.7 ms").savefig(image, dpi=150)
