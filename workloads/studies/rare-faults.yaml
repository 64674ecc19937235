# Single faults in a classifier: what range checks and checksums catch (needs the accuracy extra).
npu: {base: memory-centric, fit: 100}
streams:
  - model: digits-cnn
    protections: [{kind: abft, layers: [h0, op]}, ranger]
    accuracy: {trials: 10000}
requests: 100
