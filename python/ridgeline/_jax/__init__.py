"""The JAX binding: XLA custom calls, and how JAX's transformations pass through them."""
