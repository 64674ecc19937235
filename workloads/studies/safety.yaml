# Soft errors in a camera's chip under TMR, at made-up rates (needs the accuracy extra).
npu:
  base: faws-gpu
  fit: 20
  vector: {fit: 2}
  buffer: {fit: 200, bursts: [0.9, 0.1], scrub: 1 s}
  dram: {fit: 0.05, capacity: 1 GB, ecc: secded, scrub: 1 min}
streams:
  - model: digits-cnn
    arrivals: {kind: constant, rate: 30/s}
    protections: [tmr]
    accuracy: {trials: 1000, lasting_samples: 30}  # the requests between two scrubs
requests: 10
