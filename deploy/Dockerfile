# The targets `server` and `device`, for amd64 and arm64. The build context is the repository's root.
# docs/operations.md says how to use them.

FROM rust:1.89-slim-bookworm AS rust

FROM python:3.11-bookworm AS wheel
COPY --from=rust /usr/local/cargo /usr/local/cargo
COPY --from=rust /usr/local/rustup /usr/local/rustup
ENV CARGO_HOME=/usr/local/cargo RUSTUP_HOME=/usr/local/rustup PATH=/usr/local/cargo/bin:$PATH
WORKDIR /source
COPY . .
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheels .

FROM python:3.11-slim-bookworm AS base
ENV ORT_DISABLE_TELEMETRY=1 PYTHONUNBUFFERED=1
# A new named volume gets the owner of the directory on which it is mounted.
RUN useradd --uid 10001 --user-group --home-dir /var/lib/fedge fedge \
    && install -d -o fedge -g fedge -m 700 /var/lib/fedge /invites
WORKDIR /var/lib/fedge

FROM base AS device
# A list of extras, such as media,tables.
ARG EXTRAS=""
RUN --mount=from=wheel,source=/wheels,target=/wheels \
    pip install --no-cache-dir "$(echo /wheels/fedge-*.whl)${EXTRAS:+[$EXTRAS]}"
USER 10001
VOLUME /var/lib/fedge
ENTRYPOINT ["fedge-client"]
CMD ["/invites/device.invite", "--data", "/data", "--state", "/var/lib/fedge"]

FROM base AS server
RUN apt-get update \
    && apt-get install --yes --no-install-recommends mosquitto \
    && rm -rf /var/lib/apt/lists/*
# Add torch to submit jobs that are not compiled yet.
ARG EXTRAS=server
RUN --mount=from=wheel,source=/wheels,target=/wheels \
    pip install --no-cache-dir "$(echo /wheels/fedge-*.whl)${EXTRAS:+[$EXTRAS]}"
USER 10001
VOLUME /var/lib/fedge
EXPOSE 8883 11880
ENTRYPOINT ["fedge"]
CMD ["serve", "--queue", "--home", "home", "--listen", "0.0.0.0:8883"]
