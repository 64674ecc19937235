# Qwen2-7B answers random chat requests on a TPU v4, with continuous batching.
npu: tpu-v4
streams:
  - model: qwen2-7b
    seq: 512
    new_tokens: 64
    arrivals: {kind: poisson, rate: 12/s}
    batching: {size: 64}
    first_token_deadline: 250 ms
    token_deadline: 40 ms
    warm_up: 2 s
duration: 20 s
