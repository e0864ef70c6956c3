"""Layers of other libraries whose `forward` is known. None of the libraries is imported here.

A `forward` counts as known only while it mentions no name beyond those listed, so that a release
which makes it do more is left alone.
"""

import sys
from collections.abc import Iterator
from typing import Any

from torch.nn import functional

from ridgeline._activation import GELU, PRELU, SILU

_BATCH_NORM = (
    "_assert ndim momentum training track_running_stats num_batches_tracked add_ float"
    " running_mean running_var F batch_norm weight bias eps"
)
_GROUP_NORM = "_fast_norm fast_group_norm F group_norm num_groups weight bias eps"
_DROP_AND_ACT = ("drop", "act")

# By module and class: the names that `forward` may mention, and a fact for the table's user.
Table = dict[str, tuple[str, Any]]

NORMS: Table = {
    "timm.layers.norm_act.BatchNormAct2d": (f"{_BATCH_NORM} drop act", _DROP_AND_ACT),
    "timm.layers.norm_act.SyncBatchNormAct": ("super forward hasattr drop act", _DROP_AND_ACT),
    "timm.layers.norm_act.GroupNormAct": (f"{_GROUP_NORM} drop act", _DROP_AND_ACT),
    "timm.layers.norm_act.GroupNorm1Act": (f"{_GROUP_NORM} drop act", _DROP_AND_ACT),
    "timm.layers.norm.GroupNorm": (_GROUP_NORM, ()),
    "timm.layers.norm.GroupNorm1": (_GROUP_NORM, ()),
}
"""The children that it calls after normalising."""

ACTIVATIONS: Table = {
    "transformers.activations.GELUActivation": ("act", (GELU, (("act", functional.gelu),))),
    "transformers.activations.SiLUActivation": ("nn functional silu", (SILU, ())),
    "timm.layers.activations.GELU": ("F gelu", (GELU, ())),
    "timm.layers.activations.PReLU": ("F prelu weight", (PRELU, ())),
}
"""What it computes, and the values that its attributes must have."""

DROPOUTS: Table = {
    "timm.layers.drop.DropPath": ("drop_path drop_prob training scale_by_keep", "drop_prob"),
    "torchvision.ops.stochastic_depth.StochasticDepth": ("stochastic_depth p mode training", "p"),
}
"""The attribute that holds its probability."""

PERMUTATIONS: Table = {"torchvision.ops.misc.Permute": ("torch permute dims", None)}
"""They permute by their attribute `dims`."""


def loaded(table: Table) -> Iterator[tuple[Any, Any]]:
    """The table's classes that have been imported and are as expected, each with its fact."""
    for path, (names, fact) in table.items():
        module, _, name = path.rpartition(".")
        kind = getattr(sys.modules.get(module), name, None)
        code = getattr(getattr(kind, "forward", None), "__code__", None)
        if code is None or code.co_qualname != f"{name}.forward":
            continue
        if set(code.co_names) <= set(names.split()):
            yield kind, fact
