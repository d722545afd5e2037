# From the repository's root:
#   docker build -f docker/Dockerfile --target cpu -t lightning_xai:cpu .
#   docker build -f docker/Dockerfile --target cuda -t lightning_xai:cuda .
ARG PYTHON=3.11

FROM python:${PYTHON}-slim AS base
RUN useradd --create-home --uid 1000 xai \
    && install -d -o xai -g xai /opt/venv /work /work/data /work/runs
USER xai
WORKDIR /work
# With --user, the id has no name and no home. torch asks for the one, and the caches for the other.
ENV PATH=/opt/venv/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    USER=xai \
    HOME=/tmp \
    HF_HOME=/work/data/huggingface \
    LIGHTNING_XAI_CACHE=/work/data/lightning_xai \
    WANDB_DIR=/work/runs
VOLUME ["/work/data", "/work/runs"]
CMD ["lightning_xai", "--help"]

# PyTorch's usual wheels bring their own CUDA libraries. The host gives the driver.
FROM base AS cuda
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
# By default PyPI. For another CUDA version, such as https://download.pytorch.org/whl/cu126.
ARG TORCH_INDEX=
RUN --mount=target=/source sh /source/docker/install.sh /opt/venv "$TORCH_INDEX"

FROM base AS cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN --mount=target=/source sh /source/docker/install.sh /opt/venv "$TORCH_INDEX"
