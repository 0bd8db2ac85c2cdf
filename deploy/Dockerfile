# The node daemon's image. Build it from the repository's root, or run deploy/dist.
ARG RUST_IMAGE=rust:1.95-slim
# The hook runs on the host, so it is linked against the oldest glibc that hosts have, 2.28. A builder with a newer one
# must hold that glibc too, with a libgcc_eh.a that suits it, and name it in VRAMSHARE_SYSROOT.
ARG BUILDER_IMAGE=buildpack-deps:buster
# With 1.20.0, a container that has a read-only /etc/nvidia does not start.
ARG TOOLKIT_IMAGE=nvcr.io/nvidia/k8s/container-toolkit:v1.20.2
# It needs glibc and libgcc, since the daemon and nvidia-ctk load the host's NVML.
ARG BASE_IMAGE=debian:13-slim

FROM ${RUST_IMAGE} AS rust
FROM ${TOOLKIT_IMAGE} AS toolkit

FROM ${BUILDER_IMAGE} AS builder
COPY --from=rust /usr/local/rustup/toolchains/*/ /opt/rust/
ENV PATH=/opt/rust/bin:$PATH
WORKDIR /src
COPY . .
# One at a time: built together, the hook would get the daemon's features and their dependencies.
RUN cargo install --locked --root /out --path src/hook \
 && cargo install --locked --root /out --path src/node
RUN readelf --version-info /out/bin/vramshare-hook >versions \
 && if grep -E 'GLIBC_2\.(29|[3-9][0-9])' versions; then echo "the hook needs a glibc newer than 2.28" >&2; exit 1; fi

FROM ${BASE_IMAGE}
LABEL org.opencontainers.image.title=vramshare org.opencontainers.image.licenses=Apache-2.0
COPY LICENSE /usr/share/doc/vramshare/
COPY --from=toolkit /artifacts/rpm/usr/bin/nvidia-ctk /artifacts/rpm/usr/bin/nvidia-cdi-hook /usr/local/bin/
COPY --from=builder /out/bin/ /usr/local/bin/
CMD ["vramshare", "run"]
