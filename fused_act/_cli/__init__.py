"""`python -m fused_act info`, `check` and `bench`. benchmarks/ uses the same cases."""
