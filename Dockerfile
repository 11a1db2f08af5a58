# docker build --target gpu -t mcore-bridge .
# docker run --gpus all --ipc host mcore-bridge pytest -m gpu     (the smoke test)
# docker build --target cpu -t mcore-bridge:cpu .
ARG GPU_BASE=nvcr.io/nvidia/pytorch:25.11-py3
ARG CPU_BASE=python:3.11-slim

# For converting and checking on any machine.
FROM ${CPU_BASE} AS cpu
ENV VENV=/opt/venv PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /opt/mcore-bridge
COPY . .
RUN scripts/install.sh
WORKDIR /data
ENTRYPOINT ["mcore-bridge"]
CMD ["--help"]

# For training. The project declares only lower bounds, so the image keeps its own torch and
# Transformer Engine; the constraint turns any attempt to replace them into an error.
FROM ${GPU_BASE} AS gpu
SHELL ["/bin/bash", "-o", "pipefail", "-c"]
WORKDIR /opt/mcore-bridge
COPY . .
RUN pip list --format=freeze | grep -iE '^(torch|transformer[-_]engine)==' > /tmp/keep.txt \
    && pip install --no-cache-dir --constraint /tmp/keep.txt . pytest pytest-timeout pytest-xdist hypothesis
CMD ["mcore-bridge", "--help"]
