sources: >-
  The 10 SMs of 32 cores, and the tiles, of the FAWS experiments (Shresthamali et al., ISPA 2022).
  They model no time, so the clock, buffers and bandwidth are ours.
clock: 1 GHz
array:
  {units: 10, rows: 1, cols: 32, dataflow: ws, depth: {default: 32, conv: 16}, split: tiles,
   pe_bits: 32, packs_narrow: false}
vector: {lanes: 320}
buffer: {weights: 4 MB, activations: 4 MB, tile: 256 KB}
dram: {bandwidth: 200 GB/s}
formats: {weights: fp32, activations: fp32, accumulator: fp32}
