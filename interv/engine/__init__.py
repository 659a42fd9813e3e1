"""Every forward pass that the library starts."""
