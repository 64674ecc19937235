"""Large collectives as a run's tasks show them, and what the wires allow at best."""

from math import prod
from typing import NamedTuple

from mixed_studies import run_on_edge
from small_systems import language

LINK_BYTES_PER_S = 1e9


class Wiring(NamedTuple):
    topology: str
    sides: tuple[int, ...]

    def __str__(self):
        return f"{self.topology}-{'x'.join(map(str, self.sides))}"

    @property
    def chips(self):
        return prod(self.sides)

    @property
    def ports(self):
        """Of the chip that has fewest."""
        return len(self.sides) * (2 if self.topology in ("ring", "torus") else 1)

    @property
    def cut_links(self):
        """Between two halves of the chips."""
        if self.topology == "switch":
            return self.chips // 2
        return self.chips // max(self.sides) * (1 if self.topology == "mesh" else 2)

    def least_s(self, sent_bytes, crossing_bytes):
        """For what a chip must send, and what must pass from one half to the other."""
        return max(sent_bytes / self.ports, crossing_bytes / self.cut_links) / LINK_BYTES_PER_S

    def longest_collective_s(self, stream):
        link = {"bandwidth": "1 GB/s", "topology": self.topology}
        if self.topology in ("mesh", "torus"):
            link |= {"dimensions": len(self.sides), "shape": self.sides}
        tasks = run_on_edge(stream, {"system": {"npus": self.chips, "link": link}}).tasks
        return tasks.loc[tasks["engine"] == "link", "compute_s"].max()


RING, LINE, SWITCH = Wiring("ring", (16,)), Wiring("mesh", (8,)), Wiring("switch", (8,))
MESH, TORUS, CUBE = Wiring("mesh", (4, 4)), Wiring("torus", (4, 4)), Wiring("torus", (4, 4, 4))


def all_reduce_s(wiring, layers_file):
    """Its time and its bound. The second product's K is split, so its sums are added up."""
    rows, width, chips = 256, 1024, wiring.chips
    model = layers_file([(rows, width, width)] * 2)
    size_bytes = rows * width
    return (
        wiring.longest_collective_s({"model": model, "parallel": {"tensor": chips}}),
        wiring.least_s(2 * size_bytes * (chips - 1) / chips, size_bytes),
    )


def all_to_all_s(wiring, prompts, folder):
    """Its time and its bound. A prompt's tokens are on one chip, and each goes to one expert."""
    tokens, width, chips = 512, 64, wiring.chips
    config = {"num_local_experts": chips, "num_experts_per_tok": 1, "num_hidden_layers": 1}
    keys = {"seq": tokens - 1, "new_tokens": 1, "batch": prompts, "parallel": {"expert": chips}}
    size_bytes = (tokens - 1) * width
    return (
        wiring.longest_collective_s(language(folder, "mixture", config, **keys)),
        wiring.least_s(size_bytes * (chips - 1) / chips, size_bytes / 2 * max(1, prompts / 2)),
    )
