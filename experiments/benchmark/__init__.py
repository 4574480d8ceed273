"""Times this project beside PyTorch. Each side runs in a process of its own."""
