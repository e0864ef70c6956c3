import jax
import pytest

import without_torch  # noqa: F401

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def devices(request):
    try:
        found = jax.devices(request.param)
    except RuntimeError:
        pytest.skip("needs a GPU")
    with jax.default_device(found[0]):
        yield found
