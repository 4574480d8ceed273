"""The attacks of an evaluation, each as a `Search` that the pool drives."""
