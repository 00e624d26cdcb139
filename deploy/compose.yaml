# Two shards on one machine. Trainers join the network "paramd". From this directory:
#
#   paramctl credentials keys --hosts shard-0,shard-1
#   docker compose build
#   PARAMD_USER=$(id -u) docker compose up
name: paramd

x-shard: &shard
  image: paramd:0.1.0
  pull_policy: never
  # The owner of ./keys, who alone can read it.
  user: ${PARAMD_USER:-1000}
  environment:
    PARAMD_LISTEN: 0.0.0.0:7400
    PARAMD_HTTP: 0.0.0.0:7480
    PARAMD_PEERS: shard-0:7400,shard-1:7400
    PARAMD_CREDENTIALS: /etc/paramd/credentials
    PARAMD_MUTUAL_TLS: "true"
  mem_limit: 8g
  restart: unless-stopped
  # Long enough to write all of its memory to a slow disk.
  stop_grace_period: 10m
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  shard-0:
    <<: *shard
    # One service builds the image, and both run it.
    build: { context: .., dockerfile: deploy/Dockerfile }
    command: ["--advertise=shard-0:7400"]
    ports: ["127.0.0.1:7480:7480"]
    volumes: ["shard-0:/var/lib/paramd", "./keys/shard:/etc/paramd/credentials:ro"]
  shard-1:
    <<: *shard
    command: ["--advertise=shard-1:7400"]
    volumes: ["shard-1:/var/lib/paramd", "./keys/shard:/etc/paramd/credentials:ro"]

volumes:
  shard-0:
  shard-1:

networks:
  default: { name: paramd }
