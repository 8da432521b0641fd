# The trainer on NVIDIA's PyTorch image, which brings Transformer Engine and Apex, with vLLM beside it.
# From the checkout: docker build -f docker/Dockerfile -t megatron-opdv .
ARG PYTORCH_RELEASE=26.08
FROM nvcr.io/nvidia/pytorch:${PYTORCH_RELEASE}-py3
SHELL ["/bin/bash", "-o", "pipefail", "-c"]
ENV PIP_NO_CACHE_DIR=1 UV_NO_CACHE=1

# vLLM pins its own torch, so it gets its own environment, free of the image's constraints.
ARG VLLM_RELEASE=0.35.0
ARG UV_RELEASE=0.13.15
RUN pip install "uv==${UV_RELEASE}" \
    && env -u PIP_CONSTRAINT -u UV_CONSTRAINT uv venv --seed --python "$(command -v python3)" /opt/vllm \
    && env -u PIP_CONSTRAINT -u UV_CONSTRAINT uv pip install --python /opt/vllm/bin/python \
        "vllm==${VLLM_RELEASE}" num2words

# The image's torch must stay, as its extensions are built against it. Installing compiles our kernels.
WORKDIR /opt/megatron-opdv
COPY pyproject.toml setup.py README.md LICENSE ./
COPY megatron_opdv megatron_opdv
RUN pip list --format=freeze | grep -iE '^(torch|torchvision|triton|numpy|transformer.engine|apex)==' >held.txt \
    && env -u PIP_CONSTRAINT pip install --constraint held.txt ".[fla]" \
    && rm -r build megatron_opdv \
    && ln -s "$(ldconfig -p | awk '$1 == "libnccl.so.2" && !seen++ { print $NF }')" /opt/vllm/libnccl.so.2

# The image's library path names its own torch, which vLLM's torch must not pick up.
# hadolint ignore=SC2016
RUN printf '%s\n' '#!/bin/sh' \
        'LD_LIBRARY_PATH=$(echo "$LD_LIBRARY_PATH" | tr : "\n" | grep -v /torch | paste -sd:)' \
        'exec /opt/vllm/bin/vllm "$@"' >/opt/vllm/bin/vllm-isolated \
    && chmod +x /opt/vllm/bin/vllm-isolated

# Both ends of the weight push must use one NCCL.
ENV OPDV_VLLM=/opt/vllm/bin/vllm-isolated VLLM_NCCL_SO_PATH=/opt/vllm/libnccl.so.2
WORKDIR /workspace
