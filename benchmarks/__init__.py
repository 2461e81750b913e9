"""Speed and memory beside a peer: `python -m benchmarks`. See docs/performance.md."""
