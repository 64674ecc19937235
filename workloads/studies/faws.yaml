# Ten faulty dies run a small CNN, and FAWS wins back accuracy (needs the `accuracy` extra).
npu:
  base: faws-gpu
  faults: {kind: flip, bits: {from: 23, to: 29}, rate: {uniform: [0, 0.01]}}
chips: 10
accuracy_floor: 0.95
streams:
  - model: digits-cnn
    protections: [faws]
    accuracy: {data: digits}
requests: 100
