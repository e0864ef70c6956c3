import subprocess
import sys

import jax
import numpy as np
import pytest

from ridgeline._jax import native
from ridgeline.jax import batch_norm, group_norm, instance_norm, weight_norm

X = np.ones((2, 3, 4), np.float32)
C = np.ones(4, np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: instance_norm(C), ValueError, "x must have a batch axis"),
        (lambda: batch_norm(X.astype(np.int32)), TypeError, "x must be one of .* got int32"),
        (lambda: batch_norm(X, C[:3]), ValueError, r"scale must have the shape \(4,\), got"),
        (lambda: batch_norm(X, X[:, 0]), ValueError, "scale must have the shape"),
        (lambda: instance_norm(X, C, X[0]), ValueError, r"bias .* \(4,\) or \(2, 4\)"),
        (lambda: instance_norm(X, C.astype(np.float16)), TypeError, "scale must be float32"),
        (lambda: instance_norm(X, residual=X[:1]), ValueError, "residual must have the shape"),
        (lambda: instance_norm(X, residual=X.astype(np.float16)), TypeError, "residual must be"),
        (lambda: instance_norm(X, channel_axis=0), ValueError, "must not be the batch axis"),
        (lambda: batch_norm(X, channel_axis=3), ValueError, "channel_axis must be an axis"),
        (lambda: group_norm(X, 3), ValueError, "num_groups must be a positive divisor"),
        (lambda: group_norm(X, 0), ValueError, "num_groups must be a positive divisor"),
        (lambda: group_norm(X, None), TypeError, "num_groups must be a static integer"),
        (lambda: batch_norm(X, eps=-1), ValueError, "eps must not be negative"),
        (lambda: jax.jit(batch_norm)(X, eps=0.1), TypeError, "eps must be a static number"),
        (lambda: batch_norm(X, activation="none"), ValueError, "activation must be one of"),
        (lambda: batch_norm(X, negative_slope=np.nan), ValueError, "negative_slope must be finite"),
        (lambda: batch_norm(X, negative_slope=C), ValueError, "needs activation 'leaky_relu'"),
        (lambda: batch_norm(X, input_bias=X[0]), ValueError, "input_bias must have the shape"),
        (lambda: weight_norm(X, C), ValueError, r"g must have the shape \(2,\) or \(2, 1, 1\)"),
        (lambda: weight_norm(X, C, 3), ValueError, "axis must be an axis"),
        (lambda: weight_norm(X > 0, C, 2), TypeError, "v must be one of"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.usefixtures("devices")
@pytest.mark.parametrize(
    ("operands", "message"),
    [
        ({"v": X, "g": C}, "g must have the shape"),
        ({"v": X}, "g must be given"),
        ({"v": X > 0, "g": C}, "v must be float16"),
    ],
)
def test_a_handler_refuses_what_python_would(operands, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"INVALID_ARGUMENT.*{message}"):
        jax.jit(lambda each: native.call("weight_norm", each, {"output": X}))(operands)[
            "output"
        ].block_until_ready()


def import_error_after(setup):
    program = f"{setup}\ntry: import ridgeline.jax\nexcept ImportError as error: print(error)"
    return subprocess.check_output([sys.executable, "-c", program], text=True)


def test_an_old_jax_is_refused_before_anything_is_registered():
    setup = "import jax, jaxlib; jaxlib.__version__ = '0.9.2'; del jax.ffi.register_ffi_target"
    assert "or later, found 0.9.2: pip install 'jax>=" in import_error_after(setup)


def test_a_missing_jax_says_what_to_install():
    assert "ridgeline[jax]" in import_error_after("import sys; sys.modules['jax'] = None")
