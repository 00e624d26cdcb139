# From the top of the checkout: docker build --file deploy/Dockerfile --tag paramd:0.1.0 .
FROM mambaorg/micromamba:2-debian12-slim AS build
USER root
COPY . /src
RUN /src/dev install /opt/paramd

FROM debian:12-slim
COPY --from=build /opt/paramd /opt/paramd
# Writable by any user, so that a new volume is too.
RUN install --directory --mode=1777 /var/lib/paramd
ENV PATH=/opt/paramd/bin:$PATH PARAMD_DATA_DIR=/var/lib/paramd/data
USER 10001:10001
VOLUME /var/lib/paramd
EXPOSE 7400 7480
# In this form the daemon itself gets SIGTERM, and saves its state.
ENTRYPOINT ["paramd"]
