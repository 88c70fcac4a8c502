# For a CPU: --build-arg BASE=ubuntu:24.04 --build-arg EXTRA=cpu
# The base image needs no Python. On a GPU, FlashInfer compiles its kernels with the image's nvcc.
ARG BASE=nvidia/cuda:13.0.2-devel-ubuntu24.04
FROM ${BASE}
ARG EXTRA=gpu
USER 0

# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        ca-certificates g++ libnuma1 libtcmalloc-minimal4 \
    && rm -r /var/lib/apt/lists/* \
    && useradd --create-home --uid 10001 suffice \
    && install -d -o suffice /home/suffice/.cache /home/suffice/.local /home/suffice/.local/state

COPY --from=ghcr.io/astral-sh/uv:0.14.1 /uv /usr/local/bin/
COPY . /tmp/suffice
RUN UV_MANAGED_PYTHON=1 UV_PYTHON_INSTALL_DIR=/opt/python UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1 \
    /tmp/suffice/docker/install.sh "${EXTRA}" /opt/suffice \
    && rm -r /tmp/suffice

USER 10001
ENV HOME=/home/suffice PATH=/opt/suffice/bin:${PATH}
WORKDIR /home/suffice

VOLUME /home/suffice/.local/state
EXPOSE 8000
HEALTHCHECK --start-period=20m CMD ["/opt/suffice/bin/python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["suffice", "serve"]
CMD ["HuggingFaceTB/SmolLM3-3B", "--host", "0.0.0.0"]
