"""Timings of lightning_xai beside its peers. Run ``python -m benchmarks --help``."""
