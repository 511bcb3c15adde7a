import pytest

from fmha_runtime import calls, catalog
from tests.kernels import variants


@pytest.fixture(scope="module")
def variant_pack():
    """Installs the example variants and the tests' own. Name it before `device`."""

    def forget():
        catalog.installed.cache_clear()
        calls.cached_call.cache_clear()

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FMHA_AOT_PATH", str(variants.build_pack()))
        forget()
        yield
    forget()
