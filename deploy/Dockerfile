# docker build --file deploy/Dockerfile --tag dspine-trt .
# Releases before February 2026 do not ask a Python model whether it is still ready.
ARG TRITON=26.06
FROM nvcr.io/nvidia/tritonserver:${TRITON}-py3

COPY pyproject.toml README.md LICENSE /src/
COPY plugins /src/plugins
COPY runtime /src/runtime
COPY build /src/build
COPY dspine_trt /src/dspine_trt
RUN python3 -m pip install --no-cache-dir '/src[tensorrt]' && rm -rf /src

# Kernels and timings are cached under HOME.
ENV HOME=/tmp
USER 1000
EXPOSE 8000 8001 8002
CMD ["tritonserver", "--model-repository=/mnt/models"]
