"""Seeded random shapes, strides and alignments."""

import math

import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from norm_oracle import ACTIVATIONS, DTYPES, KINDS, Case, placed


@st.composite
def cases(draw):
    kind = draw(st.sampled_from(KINDS))
    groups = draw(st.integers(1, 5))
    spatial = draw(st.lists(st.integers(1, 9) | st.sampled_from([16, 33, 64]), max_size=3))
    shape = (draw(st.integers(1, 5) | st.just(17)), groups * draw(st.integers(1, 9)), *spatial)
    per_statistic = {"instance": 1, "batch": shape[0], "group": shape[1] // groups}[kind]
    assume(math.prod(shape) < 200_000 and math.prod(spatial) * per_statistic > 1)
    dtype = draw(st.sampled_from(DTYPES))
    form = st.sampled_from([None, "shared"] if kind == "batch" else ["shared", None, "per sample"])
    activation = draw(st.sampled_from(list(ACTIVATIONS)))
    slopes = st.sampled_from([None, (1,), shape[1:2]] if activation == "leaky_relu" else [None])
    return Case(
        kind,
        shape,
        dtype,
        groups,
        activation=activation,
        residual=draw(st.booleans()),
        training=kind == "group" or draw(st.sampled_from([True, True, False])),
        parameters=(draw(form), draw(form)),
        parameter_dtype=draw(st.sampled_from([torch.float32, dtype])),
        input_bias=draw(form),
        slopes=draw(slopes),
    )


@settings(max_examples=150)
@given(case=cases(), data=st.data())
def test_any_dense_layout_and_alignment(planned_device, case, data):
    rank = len(case.shape)
    order = data.draw(st.permutations(range(rank)))

    def arrange(name, tensor):
        if name not in ("input", "residual", "grad"):
            return tensor
        return placed(tensor, order, [1] * rank, data.draw(st.sampled_from([0, 0, 0, 16, 1, 3])))

    case.check(planned_device, arrange)


@settings(max_examples=100)
@given(case=cases(), data=st.data())
def test_any_strides_on_any_argument(planned_device, case, data):
    def arrange(name, tensor):
        rank = tensor.dim()
        # A broadcast `grad` would undo the oracle's zeros beside a ReLU's kink.
        if name in ("input", "residual", "weight", "bias") and data.draw(st.integers(0, 5)) == 5:
            axis = data.draw(st.integers(0, rank - 1))
            return tensor.narrow(axis, 0, 1).clone().expand(tensor.shape)
        order = data.draw(st.permutations(range(rank)))
        steps = data.draw(st.lists(st.integers(1, 2), min_size=rank, max_size=rank))
        return placed(tensor, order, steps, data.draw(st.integers(0, 3)))

    case.check(planned_device, arrange)
