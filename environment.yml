# What it takes to build paramd and run the example. `./dev` creates it.
channels: [conda-forge, nodefaults]
dependencies:
  - bazel=7.7.1
  - gxx=14
  - pkg-config
  - libgrpc=1.78.1
  - libprotobuf=6.33.5
  - libprotobuf-static=6.33.5
  - libabseil=20260107.1
  - spdlog=1.17.0
  - gtest=1.17.0
  - gmock=1.17.0
  - libhwy=1.4.0
  - xxhash=0.8
  - cli11=2.7.2
  - indicators=2.3
  - nlohmann_json=3.12
  - prometheus-cpp=1.3.0
  - cpp-httplib=0.43.2
  - nanobind=2.12.0
  - python=3.12
  - numpy=2
  - scikit-learn=1
