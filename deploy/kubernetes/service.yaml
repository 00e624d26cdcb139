apiVersion: v1
kind: Service
metadata:
  name: paramd
spec:
  clusterIP: None
  # A shard is ready only once it has reached its peers, so they must find it before.
  publishNotReadyAddresses: true
  ports:
    - { name: grpc, port: 7400 }
    - { name: https, port: 7480 }
