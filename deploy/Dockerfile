# From the repository's root:
#   docker build -f deploy/Dockerfile --target cpu --build-arg TORCH_CPU_INDEX=URL -t clinmm .
#   docker build -f deploy/Dockerfile --target cuda -t clinmm:cuda .

# torch's default Linux wheel brings its own CUDA libraries, so the host needs only the driver.
FROM python:3.11-slim AS build-cuda
COPY . /source
RUN python -m venv /opt/clinmm \
    && /opt/clinmm/bin/pip install --no-cache-dir --constraint /source/constraints.txt "/source[notes,images]"

# The same environment with torch's CPU wheel, which TORCH_CPU_INDEX must serve.
FROM python:3.11-slim AS build-cpu
ARG TORCH_CPU_INDEX
COPY . /source
RUN python -m venv /opt/clinmm \
    && /opt/clinmm/bin/pip install --no-cache-dir --no-deps --constraint /source/constraints.txt \
        --index-url "${TORCH_CPU_INDEX:?set it to the index that pytorch.org gives for CPU wheels}" torch \
    && /opt/clinmm/bin/pip install --no-cache-dir --constraint /source/constraints.txt "/source[notes,images]"

FROM python:3.11-slim AS base
RUN useradd --uid 10001 --no-create-home clinmm && install -d -o clinmm -m 700 /state
ENV PATH=/opt/clinmm/bin:$PATH \
    CLINMM_SERVER_HOME=/state \
    CLINMM_CLIENT_HOME=/state \
    CLINMM_CACHE=/state/cache \
    HF_HOME=/state/cache/hub \
    MPLCONFIGDIR=/tmp/matplotlib
USER 10001
WORKDIR /state
CMD ["clinmm-client", "run", "--idle-if-revoked"]

FROM base AS cuda
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=build-cuda /opt/clinmm /opt/clinmm

FROM base AS cpu
COPY --from=build-cpu /opt/clinmm /opt/clinmm
