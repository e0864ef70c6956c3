"""The TensorFlow binding. Nothing here may import PyTorch."""

try:
    import keras  # noqa: F401
    import tensorflow  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError(
        f"ridgeline.tensorflow needs TensorFlow and Keras ({error}). "
        "Install them with `pip install 'ridgeline[tensorflow]'`."
    ) from error
