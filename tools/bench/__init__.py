"""The benchmark. docs/benchmark.md gives its method and its figures."""
