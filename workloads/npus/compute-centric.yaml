sources: >-
  Layerweaver's NNP-I style NPU (Oh et al., HPCA 2021), whose 12 × 4096 PEs we arrange as 64 × 64
  arrays that share the weights. DRAM energy is DDR's (Jouppi et al., ISCA 2021).
base: memory-centric
clock: 927 MHz
array: {units: 12, rows: 64, cols: 64, split: m}
dram: {bandwidth: 68 GB/s}
energy: {dram_byte: 162.5 pJ}
