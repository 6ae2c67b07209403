name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install build twine
      - run: python -m build # It builds the wheel from the sdist.
      - run: twine check --strict dist/*
      - name: The tag is the version, in each place that states it
        run: |
          version=${GITHUB_REF_NAME#v}
          test -f "dist/sparselap-$version.tar.gz"
          grep -x "## $version" CHANGELOG.md
          grep -x "version: $version" CITATION.cff
      - name: The wheel passes the sdist's core tests
        run: |
          pip install "$(echo dist/*.whl)[test]"
          tar -xf dist/*.tar.gz -C "$RUNNER_TEMP" --strip-components 1
          cd "$RUNNER_TEMP" && rm -r sparselap && python -m pytest -n auto -m core
      - uses: actions/upload-artifact@v6
        with:
          name: dist
          path: dist
