# `./dev package` builds paramd, lays its files out in $PARAMD_STAGE, and runs this recipe.
package:
  name: paramd
  version: ${{ env.get("PARAMD_VERSION") }}

source:
  path: ${{ env.get("PARAMD_STAGE") }}

build:
  script: cp -R bin include lib share "$PREFIX"
  dynamic_linking:
    binary_relocation: false

requirements:
  # The versions of environment.yml, which the programs are linked against.
  run:
    - libabseil 20260107.1.*
    - libgcc >=14
    - libgrpc 1.78.1.*
    - libhwy 1.4.0.*
    - libprotobuf 6.33.5.*
    - libstdcxx >=14
    - numpy 2.*
    - openssl 3.*
    - prometheus-cpp 1.3.0.*
    - python 3.12.*
    - spdlog 1.17.0.*
    - xxhash 0.8.*

about:
  license: Apache-2.0
  license_file: share/paramd/LICENSE
  summary: A parameter server, with its C++ and Python clients
