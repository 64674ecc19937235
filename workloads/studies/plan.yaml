# For `npusim plan`: the cheapest protections that keep a small CNN at 96% on a faulty chip.
npu:
  base: faws-gpu
  faults: {kind: flip, bits: exponent, rate: {lognormal: {median: 0.00001, sigma: 2}}}
streams:
  - model: digits-cnn
    accuracy: {samples: 600}
plan:
  accuracy_floor: 0.96
  inferences: 2000
