"""What `make accelerator-check` runs. The benchmark, which is not installed, builds on it."""
