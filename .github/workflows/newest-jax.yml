name: Newest JAX

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.x" # An older Python would hold JAX back.
      - run: pip install --upgrade jax ".[test]"
      - run: THOROUGH=1 python -m pytest -n auto -m "not cuda"

  random-programs:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.x"
      - run: pip install --upgrade jax ".[test]"
      - run: python -m pytest -n auto tests/interpreter/test_random_programs.py --hypothesis-profile long
        env:
          PROGRAMS: 2000

  upgrade-flags: # They show what the next release will do.
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        flag: [JAX_CUSTOM_JVP3, JAX_CUSTOM_VJP3, JAX_REMAT3, JAX_SCAN3]
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.x"
      - run: pip install --upgrade jax ".[test]"
      - run: ${{ matrix.flag }}=1 python -m pytest -n auto -m core

  speed:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install ".[bench]"
      # Both run on one machine, in turns. The first is the release that the speed goals are set on.
      - run: python -m benchmarks versions 0.12.1 latest --output versions.json
      - run: python -m benchmarks report versions.json
      - run: python -m benchmarks compare versions.json | tee "$GITHUB_STEP_SUMMARY"
        shell: bash # With pipefail, so that a regression fails the job.
      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: versions
          path: versions.*
