"""Device code that all architectures share."""
