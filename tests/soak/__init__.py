"""Real jobs under random faults. Run as root: python tests/soak --help."""
