"""Benchmarks and the papers' figures. Run each as `python -m analysis.NAME`."""
