# Qwen2 1.5B answers under FT2 while ResNet-50 fills the array's idle time. Needs no download.
npu: tpu-v5e
streams:
  - model: qwen2-1.5b
    seq: 180
    new_tokens: 60
    protections: [ft2]
  - model: resnet50
    batch: 4
duration: 1 s
