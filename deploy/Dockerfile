# docker build -f deploy/Dockerfile --build-arg CONTROLLER=image-cache .
FROM docker.io/library/rust:1.95-bookworm AS build
ARG CONTROLLER
WORKDIR /src
COPY . .
# The same task assembles the files, so that the two ways to build cannot drift apart.
RUN cargo xtask images "$CONTROLLER" \
    && mkdir /rootfs \
    && layer="$(ls -S target/images/kuik-"$CONTROLLER"/blobs/sha256/* | head -n 1)" \
    && tar -xzf "$layer" -C /rootfs \
    && ln -s "kuik-$CONTROLLER" /rootfs/entrypoint

FROM scratch
ARG CONTROLLER
LABEL org.opencontainers.image.title="kuik-$CONTROLLER" org.opencontainers.image.licenses="Apache-2.0"
COPY --from=build /rootfs/ /
USER 65532:65532
ENTRYPOINT ["/entrypoint"]
