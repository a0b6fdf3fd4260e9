name: newest

on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  newest:
    runs-on: ubuntu-latest
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        target: [newest, pythons, facts, facts-sglang]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make ${{ matrix.target }}
      - name: Fail if a release has no record yet
        run: test -z "$(git ls-files --others --exclude-standard src | tee /dev/stderr)"
      - uses: actions/upload-artifact@v4
        if: failure() && startsWith(matrix.target, 'facts')
        with:
          name: ${{ matrix.target }}
          path: src/servable_lora/engines/*/facts
