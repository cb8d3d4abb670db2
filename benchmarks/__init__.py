"""Speed, measured as ratios beside peers in the same run. Run `python -m benchmarks`."""
