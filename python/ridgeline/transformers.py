"""Importing this lets transformers' `from_pretrained` and `pipeline` load sparse models."""

from ridgeline._sparse import quantizer as _quantizer

_quantizer.register()

__all__: list[str] = []
