# A camera's frames meet a hard deadline beside a batch job whose long tasks are split.
npu: memory-centric
streams:
  - model: mobilenet-v2
    name: camera
    arrivals: {kind: constant, rate: 120/s}
    deadline: 1 ms
    priority: 1
    reserved_buffer: 8 MB
  - model: bert-large
    name: background
    seq: 512
    batch: 16
    longest_task: 20 us
scheduler: edf
duration: 5 s
