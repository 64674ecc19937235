# ResNet-50 on dies with a few dead PEs: what retiring their columns costs in time.
npu:
  base: tpu-v1
  faults: {kind: dead, rate: 0.0001}
chips: 20
streams:
  - model: resnet50
    protections: [{kind: retire, above: 0}]
requests: 20
