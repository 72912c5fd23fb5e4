# For .github/workflows of a repository that contains spec.yaml and its data. The runner needs no GPU and no torch.
# The spec needs held-out images or scores, so that a pull request's run can be compared with main's.
name: fine-tune
on:
  push: {branches: [main]}
  pull_request:
permissions: {contents: read, pull-requests: write}
concurrency: {group: "fine-tune-${{ github.ref }}", cancel-in-progress: true}

jobs:
  train:
    # A pull request from a fork gets no secrets.
    if: ${{ github.event_name == 'push' || github.event.pull_request.head.repo.full_name == github.repository }}
    runs-on: ubuntu-latest
    env:
      # Such as tls://tunerd.example.com:50051
      TUNERD_SERVER: ${{ vars.TUNERD_SERVER }}
      TUNERD_TOKEN: ${{ secrets.TUNERD_TOKEN }}
      RUN: ci-${{ github.run_id }}-${{ github.run_attempt }}
      PULL_REQUEST: ${{ github.event.pull_request.number }}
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
      - name: Find main's latest run
        if: ${{ env.PULL_REQUEST }}
        run: |
          runs=$(tunerd list --quiet --state succeeded --label "repository=$GITHUB_REPOSITORY" --label ref=refs/heads/main)
          echo "MAIN_RUN=$(head -n 1 <<< "$runs")" >> "$GITHUB_ENV"
      - name: Train, and apply the gates
        # With exec, the runner's signal reaches tunerd and not only the shell.
        run: >
          exec tunerd start spec.yaml --upload --id "$RUN" --wait --cancel-on-exit
          --label "repository=$GITHUB_REPOSITORY" --label "ref=$GITHUB_REF" --label "commit=$GITHUB_SHA"
          ${MAIN_RUN:+--set "gates.no_worse_than=$MAIN_RUN" --set gates.tolerance=0.01}
      - name: Download the result
        run: tunerd download "$RUN" result
      - name: Report
        if: ${{ !cancelled() }}
        run: tunerd report "$RUN" --output result && cat result/summary.md >> "$GITHUB_STEP_SUMMARY"
      - name: Post the scores beside main's
        if: ${{ !cancelled() && env.PULL_REQUEST }}
        env: {GH_TOKEN: "${{ github.token }}"}
        run: |
          tunerd compare "$RUN" ${MAIN_RUN:+"$MAIN_RUN"} --step result --output result
          gh pr comment "$PULL_REQUEST" --body-file result/comparison.md --edit-last --create-if-none
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with: {name: result, path: result}
      - name: Leave no run behind
        if: ${{ cancelled() }}
        run: tunerd cancel "$RUN" || true
