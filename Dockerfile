ARG BASE=docker.io/library/python:3.14-slim-trixie

FROM ${BASE} AS build
WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY model_store model_store
COPY service service
RUN python3 -m venv /opt/eyepoint \
    && /opt/eyepoint/bin/pip install --no-cache-dir --constraint constraints.txt . \
    && /opt/eyepoint/bin/pip uninstall --yes pip setuptools

FROM ${BASE}
COPY --from=build /opt/eyepoint /opt/eyepoint
# The service writes only to TMPDIR, which is in memory, so the root file system can be read-only.
ENV PATH=/opt/eyepoint/bin:$PATH EYEPOINT_HOST=0.0.0.0 TMPDIR=/dev/shm ORT_DISABLE_TELEMETRY=1
USER 10001:10001
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=10s CMD ["python", "-c", \
    "import os, http.client as h; c = h.HTTPConnection('127.0.0.1', int(os.getenv('EYEPOINT_PORT') or 8000)); c.request('GET', '/health/ready'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["eyepoint"]
CMD ["serve"]
