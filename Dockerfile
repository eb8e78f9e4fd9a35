# docker build -t reins .                           CUDA; torch's wheels bring its libraries
# docker build -t reins --build-arg VARIANT=cpu .   CPU only, and much smaller
ARG VARIANT=cuda

FROM python:3.12.12-slim-bookworm AS base

FROM base AS build
ARG VARIANT
RUN pip install --no-cache-dir uv==0.14.0 && python -m venv /opt/reins
WORKDIR /src
COPY pyproject.toml constraints.txt ./
RUN if [ "$VARIANT" = cpu ]; then export UV_TORCH_BACKEND=cpu; fi \
    && uv pip install --no-cache --compile-bytecode --python /opt/reins \
        -c constraints.txt -r pyproject.toml
COPY . .
RUN uv pip install --no-cache --compile-bytecode --python /opt/reins --no-deps .

FROM base AS runtime-cpu

FROM base AS runtime-cuda
# Triton compiles a small launcher in C when it first runs. Debian drops superseded versions,
# so pinning these would only break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

# hadolint ignore=DL3006
FROM runtime-${VARIANT}
RUN useradd --uid 1000 --create-home reins && install -d -o reins /models /kernels /cache
COPY --from=build /opt/reins /opt/reins
ENV PATH=/opt/reins/bin:$PATH \
    HF_HOME=/models \
    NUMBA_CACHE_DIR=/kernels/numba \
    TRITON_CACHE_DIR=/kernels/triton \
    REINS_MODEL=HuggingFaceTB/SmolLM2-1.7B-Instruct \
    REINS_HOST=0.0.0.0 \
    REINS_PORT=8000 \
    REINS_GRACE_PERIOD=8
USER 1000
VOLUME ["/models", "/kernels"]
EXPOSE 8000
HEALTHCHECK --start-period=30m --interval=15s CMD ["python", "-c", \
    "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.environ['REINS_PORT'])); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["reins", "serve"]
