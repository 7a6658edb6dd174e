# From the repository's root: docker build -f docker/cpu.Dockerfile -t ascwfbp:cpu .
FROM python:3.11-slim-bookworm

ARG TORCH=torch
WORKDIR /opt/ascwfbp
COPY . .
RUN TORCH_INDEX=https://download.pytorch.org/whl/cpu PIP_NO_CACHE_DIR=1 docker/install.sh --system \
    && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_*
