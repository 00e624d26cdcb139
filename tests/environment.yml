# The oracles and stock clients that the Python tests use. `./dev test` creates it.
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.12
  - numpy=2
  - pytorch-cpu=2.10.0
  - scipy=1
  - scikit-learn=1
  - cmake
  - safetensors
  - grpcio=1.78.1
  - grpcurl
  - protobuf=6.33.5
  - python-xxhash
  - pytest
  - etcd=3.4.16
  - prometheus=2.34.0
  - kustomize=5.8.1
  - docker-compose=5.5.1
  - pyyaml
  - transformers=4
  - accelerate
  - lightning=2
