FROM python:3.11-slim-bookworm

# torch.compile builds its kernels with a C++ compiler. KubeRay's probes run wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ wget \
    && rm -rf /var/lib/apt/lists/*

# The default is torch without CUDA, several gigabytes smaller. docker-compose.gpu.yml changes it.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
WORKDIR /src
COPY constraints.txt ./
RUN pip install --no-cache-dir --constraint constraints.txt ${TORCH_INDEX:+--extra-index-url $TORCH_INDEX} torch
COPY pyproject.toml README.md ./
COPY client client
COPY core core
COPY migrations migrations
COPY service service
COPY workers workers
RUN pip install --no-cache-dir --constraint constraints.txt ".[s3]"

# A new volume takes its owner from the folder that it covers.
RUN useradd --create-home --user-group --uid 1000 trainshed \
    && install --directory --owner trainshed --mode 700 /home/trainshed/.trainshed
# By number, since Kubernetes cannot check `runAsNonRoot` against a name.
USER 1000:1000
WORKDIR /home/trainshed
EXPOSE 8642
CMD ["trainshed", "serve", "--host", "0.0.0.0"]
