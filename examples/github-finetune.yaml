# For .github/workflows of a repository that contains spec.yaml and its data. The runner needs no GPU and no torch.
name: fine-tune
on:
  push: {branches: [main]}
permissions: {contents: read}
concurrency: {group: fine-tune, cancel-in-progress: true}

jobs:
  train:
    runs-on: ubuntu-latest
    env:
      # Such as tls://tunerd.example.com:50051
      TUNERD_SERVER: ${{ vars.TUNERD_SERVER }}
      TUNERD_TOKEN: ${{ secrets.TUNERD_TOKEN }}
      RUN: ci-${{ github.run_id }}-${{ github.run_attempt }}
    steps:
      - uses: actions/checkout@v4
        with: {lfs: true}
      - uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - name: Install the client
        # A wheel's address, or git+ and that of tunerd's repository.
        env: {SOURCE: "${{ vars.TUNERD_SOURCE }}"}
        run: pip install "$SOURCE"
      - name: Upload the data and check the spec
        run: tunerd check spec.yaml --upload
      - name: Train, and apply the spec's gates
        # With exec, the runner's signal reaches tunerd and not only the shell.
        run: exec tunerd start spec.yaml --upload --id "$RUN" --wait --cancel-on-exit
      - name: Download the result
        run: tunerd download "$RUN" result
      - name: Report
        if: ${{ !cancelled() }}
        run: tunerd report "$RUN" --output result && cat result/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with: {name: result, path: result}
      - name: Leave no run behind
        if: ${{ cancelled() }}
        run: tunerd cancel "$RUN" || true
