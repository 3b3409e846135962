# A server for one artefact, with no PyTorch. docs/server.md says how to build and run it.
FROM python:3.12-slim
ARG EXTRAS=cpu,openvino,serve,text
WORKDIR /src
COPY pyproject.toml README.md LICENSE ./
COPY models models
COPY vit_deploy vit_deploy
RUN pip install --quiet --no-cache-dir ".[${EXTRAS}]"
RUN useradd --create-home server
USER server
WORKDIR /home/server
EXPOSE 8000
HEALTHCHECK --start-period=2m CMD ["python", "-c", "import urllib.request as web; web.urlopen('http://127.0.0.1:8000/health')"]
# The server refuses this address unless VIT_DEPLOY_API_KEY is set, or --no-api-key is given.
ENTRYPOINT ["vit-deploy", "serve", "--host", "0.0.0.0", "--port", "8000"]
CMD ["--engine", "/model/vit.onnx"]
