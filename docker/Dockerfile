# Build from the repository's root. docs/deploy.md has the commands for CUDA and for a CPU.
ARG BASE_IMAGE=debian:bookworm-slim

FROM ${BASE_IMAGE} AS base
# torch.compile and Triton need the compiler and Python's headers while they run. tini reaps orphans as PID 1.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates fonts-dejavu-core g++ python3 python3-dev tini \
    && rm -r /var/lib/apt/lists/*

# Stands in for a folder of wheels, which `--build-context wheels=FOLDER` gives.
FROM scratch AS wheels
COPY constraints.txt /

FROM base AS build
RUN apt-get update && apt-get install --yes --no-install-recommends python3-venv && python3 -m venv /opt/tunerd
ENV PATH=/opt/tunerd/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_FIND_LINKS=/wheels PIP_CONSTRAINT=/source/constraints.txt
WORKDIR /source
# torch's default build is for CUDA. Name the index of another, such as the CPU's, here.
ARG TORCH_INDEX_URL=
ARG EXTRAS=server,bitsandbytes,gcs,s3
# The dependencies come first, from empty packages, so that a change of the code does not fetch them again.
COPY pyproject.toml constraints.txt ./
COPY proto/tunerd_proto/version.py proto/tunerd_proto/
RUN --mount=type=bind,from=wheels,target=/wheels --mount=type=secret,id=ca \
    if [ -s /run/secrets/ca ]; then export PIP_CERT=/run/secrets/ca; fi \
    && touch README.md \
    && pip install --no-deps ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} torch \
    && pip install ".[${EXTRAS}]" \
    && pip uninstall --yes tunerd \
    && pip install --target /backend hatchling

FROM build AS package
COPY . .
RUN PYTHONPATH=/backend pip install --no-deps --no-index --no-build-isolation --prefix /package .

FROM base
COPY --from=build /opt/tunerd /opt/tunerd
COPY --from=package /package /opt/tunerd
# Any uid may write here. torch asks for the user's name, which such a uid has only through USER.
RUN install --directory --mode=1777 /var/lib/tunerd
# Some clusters mount the NVIDIA driver at /usr/local/nvidia, and leave it to the image to look there.
ENV PATH=/opt/tunerd/bin:/usr/local/nvidia/bin:$PATH \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib \
    USER=tunerd \
    HOME=/var/lib/tunerd/home \
    HF_HOME=/var/lib/tunerd/hub \
    TUNERD_STATE_DIR=/var/lib/tunerd/state \
    TUNERD_LISTEN=0.0.0.0:50051 \
    TUNERD_METRICS_LISTEN=0.0.0.0:9464 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 65532:65532
WORKDIR /var/lib/tunerd
VOLUME /var/lib/tunerd
EXPOSE 50051 9464
HEALTHCHECK --interval=30s --timeout=10s --start-period=30s CMD ["python", "-m", "tunerd_server.healthcheck"]
ENTRYPOINT ["tini", "--", "tunerd"]
CMD ["serve"]
