# docker build -t truetoken .
# docker run -p 127.0.0.1:8000:8000 -v truetoken-models:/models truetoken [MODEL] [FLAGS]

FROM python:3.12-slim AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++
# Optional parts, with commas: --build-arg EXTRAS=grpc,ray
ARG EXTRAS=grpc
COPY . /source
RUN python -m venv /opt/truetoken \
    && /opt/truetoken/bin/pip install --no-cache-dir "/source${EXTRAS:+[$EXTRAS]}"

FROM python:3.12-slim
RUN useradd --uid 1000 --create-home truetoken && install --directory --owner truetoken /models
COPY --from=build /opt/truetoken /opt/truetoken
ENV PATH=/opt/truetoken/bin:$PATH HF_HOME=/models
USER 1000
VOLUME /models
EXPOSE 8000
# The first start downloads the model. Override this check if you change --port or use TLS.
HEALTHCHECK --start-period=10m CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000, timeout=5); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["truetoken", "serve", "--host", "0.0.0.0"]
