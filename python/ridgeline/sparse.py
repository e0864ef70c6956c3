"""2:4 sparse matrices: of each four neighbours in a row, at most two are not zero.

`sparsify` prunes a whole model, `densify` makes it trainable, and `save` and `load` keep it.
`prune`, `compress` and the products work on single matrices of float16, bfloat16, float32, int8
or float8_e4m3fn.
"""

from ridgeline._sparse.checkpoint import load, save
from ridgeline._sparse.model import sparsify
from ridgeline._sparse.product import linear, matmul, search
from ridgeline._sparse.training import densify
from ridgeline._sparse.weight import SparseWeight, compress, prune

__all__ = [
    "SparseWeight",
    "compress",
    "densify",
    "linear",
    "load",
    "matmul",
    "prune",
    "save",
    "search",
    "sparsify",
]
