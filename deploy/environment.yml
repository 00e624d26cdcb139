# What it takes to package paramd. `./dev package`, `./dev install` and `./dev wheel` create it.
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.12
  - patchelf
  - rattler-build=0.63.0
  - wheel
