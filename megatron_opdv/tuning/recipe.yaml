# The recipe of `opdv tune`: a small model, and a few hundred rows with short answers.
# On rows with boxes, encoder.py adds the training of the vision encoder.
# docs/reference/measurements.md says why.
hf-model: HuggingFaceTB/SmolVLM-256M-Instruct
max-pixels: 262144
max-response-length: 12
method: seq-kd
train-iters: 50
global-batch-size: 8
lr: 1e-4
lr-decay-style: linear
adam-beta1: 0.3
lr-warmup-iters: 12
