"""Single-step adversarial training and catastrophic overfitting, in JAX."""
