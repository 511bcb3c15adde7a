"""What the runtime says and does on a Blackwell."""

import json
import warnings

import pytest
from click.testing import CliRunner

import fmha_runtime as fmha
from fmha_runtime.commands.cli import main
from fmha_runtime.packs import catalog
from tests.host.toy import empty
from tests.interpreter.driver import Driver

CAVEAT = "have not run on hardware"
B200, B300, H100 = (10, 0), (10, 3), (9, 0)


def recording(capability):
    return Driver(capability=capability, executes=False).installed()


@pytest.mark.parametrize(("capability", "count"), [(B200, 1), (B300, 1), (H100, 0)])
def test_the_first_use_warns_once(capability, count):
    with recording(capability) as stand_in, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for dim in (64, 64, 128):
            fmha.attention(*[empty(1, 200, 1, dim)] * 3)
    assert len(stand_in.launches) == 3
    assert sum(CAVEAT in str(warning.message) for warning in caught) == count


def test_list_and_check_say_so():
    with Driver(count=0).installed():
        assert CAVEAT in CliRunner().invoke(main, ["list"]).output
        assert CAVEAT in CliRunner().invoke(main, ["check"]).output
        assert CAVEAT in " ".join(json.loads(CliRunner().invoke(main, ["list", "--json"]).output)["caveats"])


def test_check_validates_every_kernel():
    with Driver(capability=B200).installed() as stand_in:
        result = CliRunner().invoke(main, ["check", "--require-gpu"])
        kernels = {
            k for k in catalog.installed().kernels if k.spec.arch in ("sm_100", "sm_100f") and not k.spec.variant
        }
    assert result.exit_code == 0, result.output
    assert {launch.kernel for launch in stand_in.launches} == kernels


@pytest.mark.parametrize(
    ("capability", "rows", "cleared"), [(B200, 1023, True), (B300, 5, True), (B200, 1025, False), (H100, 5, False)]
)
def test_bit_85_is_cleared_in_the_maps_of_small_arrays(capability, rows, cleared):
    with recording(capability) as stand_in:
        arrays = [empty(1, rows, 1, 64) for _ in range(2)]
        for array in arrays:  # the second call only replaces the maps' addresses
            fmha.attention(array, array, array, num_splits=1)
    for launch in stand_in.launches:
        assert [int.from_bytes(launch.parameters[name], "little") >> 85 & 1 for name in "qkv"] == [not cleared] * 3
