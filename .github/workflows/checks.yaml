name: checks
on:
  push: {branches: [main]}
  pull_request:
permissions: {contents: read}

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    env:
      # The index of torch's CPU build. Without it, the CUDA build takes most of the runner's disk.
      PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_INDEX_URL }}
      TORCH_INDEX_URL: ${{ vars.TORCH_INDEX_URL }}
      TUNERD_TEST_BASE_IMAGE: debian:bookworm-slim
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run
