# podman build -t tiled .    or    docker build -f Containerfile -t tiled .
# The image holds compiled code for TILED_CPU, an LLVM name such as x86-64-v3 or neoverse-n1.
ARG TILED_CPU=generic

FROM docker.io/library/debian:bookworm-slim AS build
RUN apt-get update && apt-get install -y --no-install-recommends python3-venv gcc libc6-dev
COPY . /src
ARG TILED_CPU
# COPY rounds files' times, so bytecode that goes by them would be made again at every start.
RUN PIP_COMPILE=0 /src/scripts/install \
    && python3 -m compileall -qf --invalidation-mode unchecked-hash /usr/local/lib/tiled

FROM docker.io/library/debian:bookworm-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends python3 libseccomp2 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 9750 tiled \
    && useradd --uid 9750 --gid tiled --no-create-home --shell /usr/sbin/nologin tiled
COPY --from=build /usr/local /usr/local
COPY --from=build /etc/tiled /etc/tiled
ARG TILED_CPU
ENV TILED_CPU=$TILED_CPU TILED_RUN_DIR=/run/tiled
RUN install -d -o tiled -g tiled /run/tiled
USER 9750:9750
ENTRYPOINT ["tiled"]
CMD ["run", "-c", "/etc/tiled/tiled.toml"]
