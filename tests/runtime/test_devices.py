from types import SimpleNamespace

import pytest
import torch

import itfs
from itfs.runtime import devices, library, memo, shortcuts

CPU = torch.device("cpu")


@pytest.fixture
def arch_for(monkeypatch):
    def arch_for(**properties):
        gpu = SimpleNamespace(name="Some GPU", **properties)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
        monkeypatch.setattr(torch.version, "hip", "6.4" if "gcnArchName" in properties else None)
        return devices._native_arch.__wrapped__(torch.device("cuda", 0))

    return arch_for


@pytest.mark.parametrize(
    ("major", "minor", "arch"),
    [
        (8, 0, "sm_80"),
        (8, 6, "sm_80"),
        (8, 7, "compute_80"),
        (8, 9, "sm_89"),
        (9, 0, "sm_90a"),
        (10, 0, "sm_100"),
        (10, 1, "compute_90"),
        (10, 3, "sm_100"),
        (11, 0, "compute_90"),
        (12, 1, "sm_120"),
        (13, 0, "compute_90"),
    ],
)
def test_each_nvidia_gpu_gets_code_that_it_can_run(arch_for, major, minor, arch):
    assert arch_for(major=major, minor=minor) == arch


def test_an_amd_gpu_is_known_by_its_name_without_features(arch_for):
    assert arch_for(major=9, minor=4, gcnArchName="gfx942:sramecc+:xnack-") == "gfx942"


def test_a_device_without_kernels_is_named_beside_the_supported_ones(arch_for):
    with pytest.raises(itfs.Error, match=r"Some GPU \(sm_75\).*sm_80"):
        arch_for(major=7, minor=5)
    with pytest.raises(itfs.Error, match=r"Some GPU \(gfx90a\).*gfx942, gfx950"):
        arch_for(major=9, minor=0, gcnArchName="gfx90a:xnack-")
    with pytest.raises(itfs.Error, match="'meta'"):
        devices.arch_of(torch.device("meta"))


def test_overrides_nest_and_forget_prepared_calls():
    prepared = memo.call_cache()
    with devices.override(CPU, "gfx942", "outer.so"):
        with devices.override(CPU, "sm_80"):
            prepared["call"] = devices.arch_of(CPU)
            assert prepared == {"call": "sm_80"}
        assert (devices.arch_of(CPU), devices.ordinal(CPU), prepared) == ("gfx942", 0, {})
        assert library.stand_in_drivers == {"gfx942": "outer.so"}
    assert (devices.arch_of(CPU), devices.ordinal(CPU)) == ("cpu", torch.get_num_threads())
    assert library.stand_in_drivers == {}


@pytest.mark.gpu
def test_the_stream_is_the_current_one_at_each_call():
    current, side = shortcuts.stream_getter(torch.device("cuda")), torch.cuda.Stream()
    with torch.cuda.stream(side):
        assert current() == side.cuda_stream
    assert current() == torch.cuda.current_stream().cuda_stream
