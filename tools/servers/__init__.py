"""Servers on loopback for the tests, the benchmark and the soak. They need only Python."""
