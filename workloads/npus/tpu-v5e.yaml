sources: NeuSim's chip files and "How to Scale Your Model". One core of 1,024 vector lanes.
clock: 1.5 GHz
array: {units: 4, rows: 128, cols: 128, dataflow: ws, packs_narrow: true}
vector: {lanes: 1024}
buffer: {shared: 128 MiB}
dram: {bandwidth: 819 GB/s, capacity: 16 GiB}  # the capacity is NeuSim's, read as GiB
formats: {weights: bf16, activations: bf16, accumulator: fp32}
