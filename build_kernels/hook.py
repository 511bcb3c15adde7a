"""Makes setuptools run the build stage. pyproject.toml puts this command in the place of `build_py`."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools.command.build_py import build_py


class BuildWithKernels(build_py):
    """Builds artifacts/, for the cards in FMHA_AOT_ARCH or else for all, and installs it as fmha_runtime/artifacts."""

    def run(self) -> None:
        cards = [card for card in re.split("[,;]", os.environ.get("FMHA_AOT_ARCH", "")) if card.strip()]
        if subprocess.call([sys.executable, "-m", "fmha_runtime", "build", *(f"--only=arch={x}" for x in cards)]):
            sys.exit("the kernels did not build")  # an editable install would shrug off an ordinary exception
        super().run()
        if self.editable_mode:
            return
        source, target = Path("artifacts"), Path(self.build_lib, "fmha_runtime", "artifacts")
        shutil.rmtree(target, ignore_errors=True)
        target.mkdir()
        listing = (source / "manifest.json").read_bytes()
        (target / "manifest.json").write_bytes(listing)
        for kernel in json.loads(listing)["kernels"]:
            shutil.copyfile(source / kernel["file"], target / kernel["file"])
