# ResNet-50 and BERT serve random arrivals within deadlines, and BERT batches its requests.
npu: memory-centric
streams:
  - model: resnet50
    arrivals: {kind: poisson, rate: 700/s}
    deadline: 4 ms
  - model: bert-base
    seq: 16
    arrivals: {kind: bursty, rate: 700/s}
    deadline: 6 ms
    batching: {size: 8}
duration: 2 s
