# docker build --target gpu -t mcore-bridge .
# docker run --gpus all --ipc host mcore-bridge     (runs `mcore-bridge doctor`)
# docker build --target cpu -t mcore-bridge:cpu .
ARG GPU_BASE=nvcr.io/nvidia/pytorch:25.11-py3
ARG CPU_BASE=python:3.11-slim

# For converting and checking on any machine.
FROM ${CPU_BASE} AS cpu
ENV VENV=/opt/venv PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /opt/mcore-bridge
COPY . .
RUN scripts/install.sh s3
WORKDIR /data
ENTRYPOINT ["mcore-bridge"]
CMD ["--help"]

# For training. The base has Python 3.12, torch 2.10, triton 3.5.0 and Transformer Engine 2.9.0.
FROM ${GPU_BASE} AS gpu
# Change this with the base: megatron-core 0.20 and later cannot be imported beside Transformer Engine 2.9.
ARG PINS="megatron-core==0.16.1 peft==0.22.0 transformers==5.27.1"
WORKDIR /opt/mcore-bridge
COPY . .
RUN deploy/install-in-image.sh ".[s3]" ${PINS} pytest pytest-timeout pytest-xdist hypothesis
CMD ["mcore-bridge", "doctor"]
