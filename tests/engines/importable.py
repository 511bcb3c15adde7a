"""Import this before an engine that `ci/engines` has installed beside the tests' own packages."""

import sys

import torch

sys.modules["kernels"] = None  # it came with the newest transformers, and the engines' older ones fail on it

# The engines import torchvision, whose operators do not load beside a CPU build of torch. None of them is called.
for name in ("nms", "qnms"):
    torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
