# From the repository's root: docker build -f deploy/Dockerfile -t pgcomm .

FROM python:3.11-slim AS build
# For the compiled core. The final image has no compiler.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev
WORKDIR /source
COPY pyproject.toml setup.py README.md LICENSE ./
COPY proto proto
COPY pgserver pgserver
COPY client client
RUN python -m venv /opt/pgcomm && /opt/pgcomm/bin/pip install --no-cache-dir ".[etcd]"

FROM python:3.11-slim
COPY --from=build /opt/pgcomm /opt/pgcomm
RUN useradd --uid 10001 --user-group --no-create-home pgserver \
    && install -d -o pgserver -g pgserver -m 0700 /var/lib/pgserver
ENV PATH=/opt/pgcomm/bin:$PATH
ENV PGSERVER_LISTEN=0.0.0.0:29600
ENV PGSERVER_STATE=/var/lib/pgserver/state.db
USER 10001:10001
VOLUME /var/lib/pgserver
EXPOSE 29600
HEALTHCHECK CMD ["python", "-c", "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:29600/healthz', timeout=5)"]
CMD ["pgserver"]
