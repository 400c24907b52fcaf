# Pawl with vLLM, for x86-64 and for aarch64 (GB200). From the root of the repository:
#   docker buildx build --platform linux/amd64,linux/arm64 --file infra/containers/Dockerfile --tag REGISTRY/pawl --push .
# The base has both architectures, and a compiler for the kernels that vLLM builds as it starts.
ARG BASE=nvidia/cuda:13.0.1-devel-ubuntu24.04
FROM ${BASE}

# KubeRay's probes use wget.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        bubblewrap ca-certificates git python3-dev python3-venv wget \
    && rm -rf /var/lib/apt/lists/*

ENV PATH=/opt/venv/bin:$PATH PAWL_HOME=/opt/pawl PIP_NO_CACHE_DIR=1 RAY_USAGE_STATS_ENABLED=0 DO_NOT_TRACK=1
# KubeRay starts Ray in a login shell, which may set PATH anew.
RUN python3 -m venv /opt/venv && echo 'export PATH=/opt/venv/bin:$PATH' > /etc/profile.d/pawl.sh

COPY constraints.txt /opt/source/
RUN pip install "$(grep '^torch==' /opt/source/constraints.txt)"

# KubeRay submits jobs through the dashboard, which is in Ray's extra `default`.
ARG EXTRAS=agents,megatron,s3,tensorboard,wandb
COPY . /opt/source
RUN pip install --constraint /opt/source/constraints.txt "/opt/source[${EXTRAS}]" "ray[default]"

ARG ENGINES=vllm
RUN for engine in ${ENGINES}; do pawl engine install "$engine" || exit; done

RUN useradd --create-home --uid 10001 --user-group pawl && mkdir -p /opt/pawl && chown pawl /opt/pawl
USER pawl
WORKDIR /home/pawl
