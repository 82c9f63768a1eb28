"""Offline benchmarks: data sets, base models, baselines, recipes and the demo."""
