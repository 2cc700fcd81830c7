# From the checkout's root:
#   docker build -f deploy/Dockerfile -t moeray:cpu .
#   docker build -f deploy/Dockerfile -t moeray:cuda --build-arg DEVICE=cuda .
ARG DEVICE=cpu

# One release of Ubuntu for both: Ray refuses to join nodes whose Pythons differ.
FROM ubuntu:24.04 AS cpu
ENV EXTRAS=""
ENV PACKAGES=""

# FlashInfer and Triton compile kernels at run time, so the compilers stay. The CUDA release
# must be that of the torch in constraints.txt.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04 AS cuda
ENV EXTRAS="[gpu]"
ENV PACKAGES="g++ python3-dev"

FROM ${DEVICE} AS base
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates python3 $PACKAGES \
    && rm -rf /var/lib/apt/lists/*

FROM base AS build
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        g++ make python3-dev python3-venv
COPY . /source
RUN python3 -m venv /opt/moeray \
    && /opt/moeray/bin/pip install --no-cache-dir -c /source/constraints.txt "/source$EXTRAS"

FROM base
COPY --from=build /opt/moeray /opt/moeray
COPY deploy/drain.py /opt/moeray/drain.py
# Without that file Ray asks cloud metadata addresses where it is, even with usage stats off.
RUN useradd --uid 10001 --user-group --create-home moeray \
    && chmod 755 /home/moeray \
    && echo '{}' >/home/moeray/ray_bootstrap_config.yaml \
    && install -d -o moeray -g moeray /var/cache/moeray
USER 10001:10001
WORKDIR /home/moeray
ENV HOME=/home/moeray \
    PATH=/opt/moeray/bin:$PATH \
    XDG_CACHE_HOME=/var/cache/moeray

# Compiled GPU kernels go to that volume too.
ENV TRITON_HOME=/var/cache/moeray \
    FLASHINFER_WORKSPACE_BASE=/var/cache/moeray \
    CUDA_CACHE_PATH=/var/cache/moeray/cuda

# For `ray start`, what `moeray serve` sets for its own Ray: cluster/embedded/environment.py.
ENV RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=disabled \
    RAY_AUTH_MODE=token \
    RAY_worker_niceness=0 \
    RAY_worker_oom_score_adjustment=0 \
    RAY_memory_monitor_refresh_ms=0 \
    RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS=1 \
    OMP_NUM_THREADS=1 \
    OPENBLAS_NUM_THREADS=1 \
    MKL_NUM_THREADS=1 \
    TOKENIZERS_PARALLELISM=false

EXPOSE 8000
CMD ["moeray", "--help"]
