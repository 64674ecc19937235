# ResNet-50 and BERT share a TPU-like NPU: one needs the array, the other needs DRAM.
npu: memory-centric
streams:
  - model: resnet50
  - model: bert-base
    seq: 16
scheduler: layerweaver
duration: 100 ms
