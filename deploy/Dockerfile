# For CPUs. Not built by any test: see docs/scaling.md. From the checkout's root:
#   docker build -f deploy/Dockerfile --target server -t tokenmill .
#   docker build -f deploy/Dockerfile --target router -t vllm-router .

FROM python:3.12-slim AS router
RUN pip install --no-cache-dir vllm-router==0.1.17
USER 65534
ENTRYPOINT ["vllm-router"]

FROM rust:1-bookworm AS build
WORKDIR /source
COPY Cargo.toml Cargo.lock ./
COPY crates crates
RUN cargo build --locked --release

FROM debian:bookworm-slim AS server
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -o 65534 /cache
COPY --from=build /source/target/release/tokenmill /usr/local/bin/
ENV HF_HOME=/cache/huggingface TOKENMILL_CACHE_DIR=/cache/tokenmill
USER 65534
EXPOSE 8000
ENTRYPOINT ["tokenmill"]
