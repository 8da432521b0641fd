# One budget for comparing the methods, on a few hundred rows with short answers.
hf-model: HuggingFaceTB/SmolVLM-256M-Instruct
max-pixels: 262144
max-response-length: 12
train-iters: 24
global-batch-size: 8
lr: 5e-5
adam-beta1: 0.3
lr-warmup-iters: 8
lr-decay-style: linear
