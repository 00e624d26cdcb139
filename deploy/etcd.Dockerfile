# etcd 3.5, as Debian maintains it. From the top of the checkout:
#
#   docker build --file deploy/etcd.Dockerfile --tag paramd-etcd:3.5 deploy
FROM debian:13-slim
RUN apt-get update \
  && apt-get install --yes --no-install-recommends etcd-server etcd-client \
  && rm -rf /var/lib/apt/lists/*
USER 10001:10001
EXPOSE 2379 2380
ENTRYPOINT ["etcd"]
