"""Timing against PyTorch, for `python -m fused_act bench` and for benchmarks/."""
