# BERT runs under TMR beside ResNet-50: how much of the redundancy does Layerweaver hide?
npu:
  base: memory-centric
  faults: {kind: flip, rate: {uniform: [0, 4.0e-7]}}
streams:
  - model: resnet50
  - model: bert-base
    seq: 16
    protections: [tmr]
scheduler: layerweaver
duration: 200 ms
