"""From dataset files to the microbatches of each step: sources, the scan, the manifest, the plan and the cache."""
