# How often one flipped bit corrupts SmolLM2's answer, with and without FT2. Downloads 270 MB.
npu: memory-centric
streams:
  - model: HuggingFaceTB/SmolLM2-135M-Instruct
    seq: 60
    new_tokens: 24
    protections: [ft2]
    accuracy: {data: questions.json, trials: 400, fault_model: exp}
requests: 1
