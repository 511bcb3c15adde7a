from tests.adapters.conftest import torch_device  # noqa: F401
