# From the repository's root: docker build -f docker/cuda.Dockerfile -t ascwfbp:cuda .
# The toolkit, which builds Horovod, must have the major version of the CUDA in torch's wheel.
ARG BASE=nvidia/cuda:13.0.1-cudnn-devel-ubuntu24.04
FROM ${BASE}

RUN apt-get update -qq \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq python3-dev python3-venv \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:${PATH}

ARG TORCH=torch
WORKDIR /opt/ascwfbp
COPY . .
RUN HOROVOD_GPU_OPERATIONS=NCCL PIP_NO_CACHE_DIR=1 docker/install.sh --system --models \
    && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_*
