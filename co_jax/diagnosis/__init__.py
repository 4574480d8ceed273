"""Where and why a model lost its robustness, from two of its checkpoints."""
