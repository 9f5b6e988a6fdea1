"""What the ISA's rules and the machine code say of the staged mainloop on AMD."""

import subprocess
from pathlib import Path

import pytest

from itfs.catalogue import Config
from itfs.toolchain import sources
from itfs.toolchain.targets import flags_of, switches_of
from tests.amd import hot_loops
from tests.emulator import kernels as emulated

# The lanes of the first half of a wave that ds_read_b128 serves together, and the bytes that the banks span.
PHASES = {
    "gfx942": ([(0, 20), (4, 16), (8, 28), (12, 24)], 128),
    "gfx950": ([(0, 12, 20, 24), (4, 8, 16, 28)], 256),
}


@pytest.mark.emulated
@pytest.mark.parametrize("arch", PHASES)
@pytest.mark.parametrize(("weights", "operand"), [("bf16", "kBf16"), ("int8", "kFp16"), ("mxfp4", "kBf16")])
def test_no_read_of_an_operand_has_a_bank_conflict(arch, weights, operand):
    """A lane's other vectors differ from its first by an XOR that all lanes share. Bytes lie as bf16 does."""
    switches = switches_of(arch)
    files = sources.snapshot("kernels/staged/operands.h", switches=switches)
    files |= {
        f"kernels/arch/{p.name}": p.read_bytes() for p in Path(emulated.__file__).parent.glob("arch/*.h")
    }
    files["places.cpp"] = Path(__file__).with_name("lds_places.cpp").read_bytes()
    flags = [*flags_of(switches | Config("moe", weights, arch).defines), f"-DITFS_OPERAND={operand}"]
    flags.append('-DITFS_ONLY_KERNEL=""')
    with sources.unpacked(files, "lds-places") as folder:
        subprocess.run(["g++", "-std=c++17", *flags, "-Ikernels", "places.cpp"], cwd=folder, check=True)
        lines = subprocess.check_output([folder / "a.out"], text=True).splitlines()

    phases, span = PHASES[arch]
    for places in zip(*(map(int, line.split()) for line in lines), strict=True):
        for half in (0, 32):
            for fours in phases:
                banks = [places[half + first + lane] % span for first in fours for lane in range(4)]
                assert sorted(banks) == list(range(0, span, 16))


@pytest.mark.parametrize("arch", PHASES)
@pytest.mark.parametrize(("weights", "share"), [("bf16", 0.75), ("fp8", 0.55)])
def test_mfmas_fill_most_of_the_loop(arch, weights, share):
    assert hot_loops.shipped(arch, weights).share >= share
