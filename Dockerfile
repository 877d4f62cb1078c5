ARG POSTGRES_MAJOR=17
# Any Debian-based image that has PostgreSQL 14 to 18 and offers Python 3.11 or later.
ARG BASE=postgres:${POSTGRES_MAJOR}

FROM ${BASE} AS runtime
# libnss-wrapper lets initdb run under a UID that has no passwd entry. PgBouncer is for `pgpod pooler`.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates libnss-wrapper pgbouncer python3 \
    && rm -rf /var/lib/apt/lists/*

FROM runtime AS build
RUN apt-get update && apt-get install -y --no-install-recommends python3-venv
WORKDIR /source
COPY pyproject.toml uv.lock ./
ENV UV_PROJECT_ENVIRONMENT=/opt/pgpod UV_PYTHON=/usr/bin/python3 UV_LINK_MODE=copy
RUN python3 -m venv /opt/uv \
    && /opt/uv/bin/pip install "uv==$(sed -n '/^name = "uv"$/{n;s/version = "\(.*\)"/\1/p;}' uv.lock)" \
    && /opt/uv/bin/uv sync --frozen --no-default-groups --no-install-project
COPY README.md ./
COPY agent agent
COPY probes probes
# A read-only root cannot cache bytecode. Unchecked, it stays valid whatever a builder does to the files' times.
RUN /opt/uv/bin/uv sync --frozen --no-default-groups --no-editable \
    && python3 -m compileall -q -f -j 0 --invalidation-mode unchecked-hash /opt/pgpod/lib \
    && chmod -R go=u-w /opt/pgpod

FROM runtime
COPY --from=build /opt/pgpod /opt/pgpod
COPY container/image/pgpod-entrypoint container/image/pgpod-healthcheck /usr/local/bin/
RUN chmod 755 /usr/local/bin/pgpod-* && ln -s /opt/pgpod/bin/pgpod /usr/local/bin/pgpod
# Where psql looks, so that `docker exec … psql` works.
ENV PGPOD_SOCKET_DIR=/var/run/postgresql
EXPOSE 5432 8000
STOPSIGNAL SIGTERM
HEALTHCHECK --interval=10s --timeout=5s --start-period=5m CMD ["pgpod-healthcheck"]
ENTRYPOINT ["pgpod-entrypoint"]
CMD ["pgpod", "run"]
