"""Small studies whose numbers can be worked out by hand: 1 kB takes 1 µs to fetch."""

import npusim
from npusim.compiler.plan import Guard, Purpose
from npusim.networks.layer import Layer, Network
from npusim.networks.model import OnePassModel, Reader


class Given(Reader):
    """Takes a `Network` as it is."""

    kind: str = "given"

    @classmethod
    def claims(cls, source):
        return False

    def read(self, source, lengths):
        return OnePassModel("toy", lambda batch: source)


class Checked(npusim.Protection):
    """Runs each layer `copies` times and checks it, with the odds of an alarm as given."""

    kind: str = "checked"
    unsettled: tuple[float, ...]
    copies: int = 1

    def rewrite(self, plan, target, decoding):
        check = target.vector_step(plan.layer.output_elements, 0, Purpose.CHECK)
        retry = plan.steps[0]._replace(purpose=Purpose.RETRY), check
        steps = (*plan.steps * self.copies, check)
        return plan._replace(steps=steps, guard=Guard(self.unsettled, retry))


def profiled(name, *layers, **keys):
    """A stream of (compute µs, weight kB) layers, named a0, a1, … for the name a."""
    made = [
        Layer(f"{name}{at}", "profiled", given_ps=round(us * 1e6), given_bytes=round(kb * 1e3))
        for at, (us, kb) in enumerate(layers)
    ]
    return stream(name, made, **keys)


def stream(name, layers, **keys):
    network = layers if isinstance(layers, Network) else Network(tuple(layers))
    return {"model": network, "name": name, "reader": Given(), **keys}


def gemm(name, m, n, k, source=None):
    return Layer(
        name,
        "gemm",
        m,
        n,
        k,
        weight_elements=k * n,
        output_elements=m * n,
        inputs=() if source is None else (source,),
        external_elements=m * k if source is None else 0,
    )


def study(*streams, buffer_kb=10, **keys):
    npu = {
        "base": "memory-centric",
        "clock": "1 MHz",
        "array": {"rows": 2, "cols": 2},
        "vector": {"lanes": 1},
        "buffer": {"weights": f"{buffer_kb} kB", "fine_tiles": False},
        "dram": {"bandwidth": "1 GB/s"},
    }
    length = {} if "duration" in keys else {"requests": 1}
    return {"npu": npu, "streams": list(streams), **length, **keys}


def timeline(result, columns=("start_s", "end_s")):
    """Each task's layer and times in µs, in the order that they start."""
    tasks = result.tasks.sort_values("start_s", kind="stable")
    times = (tasks[list(columns)] * 1e6).round(6).to_numpy().tolist()
    return [(layer, *row) for layer, row in zip(tasks["layer"], times, strict=True)]


def order(result):
    return " ".join(layer for layer, *_ in timeline(result))
