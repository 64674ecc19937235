# For `npusim sweep`: how bandwidth, the weight buffer and the scheduler shape two networks' sharing.
npu: memory-centric
streams:
  - model: resnet50
  - model: bert-base
    seq: 16
duration: 100 ms
sweep:
  npu.dram.bandwidth: [100 GB/s, 225 GB/s, 450 GB/s]
  npu.buffer.weights: {from: 4 MB, to: 64 MB, steps: 5, scale: log}
  scheduler: [fair, layerweaver]
