"""Speed and memory beside peers: `python -m benchmarks`. See docs/internals/performance.md."""
