# The recipe of quickstart.sh: a few steps of OPD-V on the demo task.
hf-model: HuggingFaceTB/SmolVLM-256M-Instruct
max-pixels: 262144
max-response-length: 8
train-iters: 6
global-batch-size: 3
lr: 4e-5
lr-warmup-iters: 0
lr-decay-style: linear
