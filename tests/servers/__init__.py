"""Throwaway servers on free loopback ports, for the tests and the benchmarks."""
