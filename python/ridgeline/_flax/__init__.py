"""The Flax binding, built on `ridgeline.jax`. Nothing here may import PyTorch."""

try:
    import flax  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError(
        f"ridgeline.flax needs Flax ({error}). Install it with `pip install 'ridgeline[flax]'`."
    ) from error
