"""simpleio against its peers, on loopback. From a checkout: ``python -m benchmarks --help``."""
