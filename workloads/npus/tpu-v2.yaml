sources: NeuSim's chip files and "How to Scale Your Model". Two cores of 1,024 vector lanes.
clock: 700 MHz
array: {units: 2, rows: 128, cols: 128, dataflow: ws, packs_narrow: false}
vector: {lanes: 2048}
buffer: {shared: 32 MB}
dram: {bandwidth: 600 GB/s, capacity: 16 GiB}  # the capacity is NeuSim's, read as GiB
formats: {weights: bf16, activations: bf16, accumulator: fp32}
