"""Several NPUs: a design point beside GenZ, and how its cost grows with the chips.

**Design point.** Llama 3.1 70B in bf16 on 16 TPU v5e, split by tensor, with a batch of 8 and 128
new tokens, in a warm process. The two tools take five turns each, and the fastest repeat counts.
No two repeats share a context. npusim runs all 128 passes; GenZ evaluates its roofline for the
prompt and for one later token. `benchmarks.language` says how to give it GenZ.

**Growth.** The same in int8, on 8 chips and on 256 under three layouts. Each replica has as many
sequences. Every stage of a pipeline is simulated, so its time may grow with those. Memory is the
peak that Python and NumPy allocate during the run.

Figures are CPU time.
"""

import tracemalloc
from functools import partial

import npusim
from benchmarks.harness import Row, cpu_seconds, show
from benchmarks.language import beside_genz

_PROMPT_LENGTHS = range(50, 690, 128)
_LARGE = [{"data": 32, "tensor": 8}, {"data": 4, "tensor": 64}, {"pipeline": 16, "tensor": 16}]
_GENZ = """
import sys, time
from GenZ import decode_moddeling, prefill_moddeling
chip = dict(Flops=197, Memory_size=16, Memory_BW=819, ICN=45, ICN_LL=1, real_values=True)
for seq in map(int, sys.argv[1:]):
    point = dict(model="meta-llama/Llama-3.1-70B", input_tokens=seq, system_name=chip, bits="bf16")
    point |= dict(batch_size=8, tensor_parallel=16)
    start = time.process_time()
    prefill_moddeling(**point)
    decode_moddeling(**point, output_tokens=128, Bb=1)
    print(time.process_time() - start)
"""


def _point(parallel: dict[str, int], seq: int, **keys: object) -> None:
    stream = {"model": "llama3-70b", "seq": seq, "new_tokens": 128, "parallel": parallel}
    stream |= {"batch": 8 * parallel.get("data", 1), **keys}
    npusim.run({"npu": "tpu-v5e", "system": {"npus": "auto"}, "streams": [stream], "requests": 1})


def design() -> list[Row]:
    point = partial(_point, {"tensor": 16})
    return beside_genz("A 70B model's design point on 16 chips", point, _GENZ)


def _cost(parallel: dict[str, int]) -> tuple[float, float]:
    point = partial(_point, parallel, formats={"weights": "int8"})
    seconds = min(cpu_seconds(point, seq) for seq in _PROMPT_LENGTHS)
    tracemalloc.start()
    point(1000)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak_bytes


def growth() -> list[Row]:
    (small_s, small_bytes), rows = _cost({"tensor": 8}), []
    for parallel in _LARGE:
        seconds, peak_bytes = _cost(parallel)
        layout = " × ".join(f"{kind} {count}" for kind, count in parallel.items())
        ours = f"{seconds / small_s:.1f}× the time and {peak_bytes / small_bytes:.1f}× the memory"
        target = f"≤ {parallel.get('pipeline', 2)}×"
        rows.append(Row(f"256 chips as {layout}, against 8", ours, target=target))
    return rows


def measure() -> list[Row]:
    return design() + growth()


if __name__ == "__main__":
    show(measure())
