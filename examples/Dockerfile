# From the repository's root: docker build -f examples/Dockerfile -t asynctrt .
# The driver comes from the host, and CUDA's other libraries from TensorRT's wheels.
FROM python:3.12 AS build
ARG EXTRAS=tensorrt,serve,text,images
COPY . /source
RUN python -m venv /venv && /venv/bin/pip install --no-cache-dir "/source[$EXTRAS]"

FROM python:3.12-slim
COPY --from=build /venv /venv
RUN useradd --uid 1000 --create-home server && install -d -o server /cache
USER 1000
ENV PATH=/venv/bin:$PATH ASYNCTRT_CACHE=/cache \
    NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 8000 8001
ENTRYPOINT ["asynctrt", "serve", "--host", "0.0.0.0"]
CMD ["--model-repository", "/models"]
