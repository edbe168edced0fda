# The `cdc` command, as an ordinary user. docs/start/docker.md says how to run it.

# The full image has the C compiler for the decoder.
FROM python:3.11-trixie AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/headrace && /opt/headrace/bin/pip install --no-cache-dir '.[aws,local,opensearch,vectors]'

FROM python:3.11-slim-trixie
# A new volume takes the owner of the folder that it is mounted on.
RUN useradd --uid 10001 --create-home headrace && install -d -o 10001 /etc/headrace/.cdc /home/headrace/.cache
COPY --from=build /opt/headrace /opt/headrace
USER 10001
WORKDIR /home/headrace
ENV PATH=/opt/headrace/bin:$PATH
ENV CDC_CONFIG=/etc/headrace/cdc.yaml
ENV CDC_LISTEN=0.0.0.0:8642
EXPOSE 8642
HEALTHCHECK --interval=10s --start-period=60s CMD ["python", "-c", "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:8642/healthz')"]
ENTRYPOINT ["cdc"]
CMD ["run"]
