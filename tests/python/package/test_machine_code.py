"""What the kernels need from the assembler, which does not promise it."""

import re
import subprocess
import sys

import pytest

from machine_code import run_tool, spilling_kernels
from ridgeline._library import library_path

LIBRARY = library_path("python").with_name("libridgeline.so")
MULTIPLY = re.compile(r"[HIQ]GMMA\.SP.*\bR(\d+)(?:, 0x[01])?(?:, gsb0)?$")
WRITE = re.compile(r"(?:@\S+ )?(?!ST|RED|BAR)(\S+) (?:P\w, )?R(\d+)\b")


def early_reuses(instructions):
    """Also a jump before the wait, which a straight reading could not follow."""
    in_use = set()
    for instruction in instructions:
        if "GMMA.SP" in instruction:
            in_use.add(int(MULTIPLY.search(instruction)[1]))
        elif instruction.startswith("WARPGROUP.DEPBAR.LE gsb0, 0x0"):
            in_use.clear()
        elif in_use and re.search(r"\b(BRA|BRX|CALL|EXIT)\b", instruction):
            yield instruction
        elif in_use and (write := WRITE.match(instruction)):
            width = 4 if ".128" in write[1] else 2 if re.search(r"64|WIDE|CS2R", write[1]) else 1
            if in_use & set(range(int(write[2]), int(write[2]) + width)):
                yield instruction


def test_the_reader_sees_an_early_write():
    multiply = "HGMMA.SP.64x8x32.F32.BF16 R24, gdesc[UR8], R24, R5, 0x1, gsb0"
    wait, load = "WARPGROUP.DEPBAR.LE gsb0, 0x0", "@P0 LDS.64 R4, [R2]"
    assert list(early_reuses([multiply, load, wait])) == [load]
    assert list(early_reuses([multiply, "LDS R4, [R5]", wait, load])) == []


@pytest.fixture(scope="module")
def targets():
    info = subprocess.check_output([sys.executable, "-m", "ridgeline", "info"], text=True)
    return re.findall(r"sm_\w+", re.search("GPU targets: .*", info)[0])


def test_the_main_kernels_do_not_spill(targets):
    if not targets:
        pytest.skip("needs a build with machine code")
    assert spilling_kernels(LIBRARY) == []


@pytest.fixture(scope="module")
def kernels(targets, tmp_path_factory):
    """Each Hopper sparse kernel's instructions, and the registers that a thread starts with."""
    if "sm_90a" not in targets:
        pytest.skip("needs a build for sm_90a")
    folder = tmp_path_factory.mktemp("cubins")
    run_tool("cuobjdump", "-arch", "sm_90a", "-xelf", "all", LIBRARY, cwd=folder)
    usage = run_tool("cuobjdump", "-arch", "sm_90a", "-res-usage", LIBRARY)
    registers = dict(re.findall(r"Function (\w*warpgroup_product\w*):\s+REG:(\d+)", usage))
    cubins = [cubin for cubin in folder.iterdir() if b"warpgroup_product" in cubin.read_bytes()]
    listing = "".join(run_tool("nvdisasm", "--print-code", cubin) for cubin in cubins)
    bodies = dict(part.split(":", 1) for part in listing.split("\n.text.")[1:])
    assert registers
    return {
        name: (re.findall(r"\*/ +(\S.*?) *;", bodies[name]), int(count))
        for name, count in registers.items()
    }


def test_no_kernel_reuses_a_code_register_before_the_wait(kernels):
    """A sparse wgmma reads it until then. Reuse gives wrong sums, but only on a busy chip."""
    for name, (instructions, _) in kernels.items():
        assert list(early_reuses(instructions)) == [], name


def test_multiplies_go_in_batches(kernels):
    """In doubt, the assembler waits after each one, and the build still succeeds."""
    for name, (instructions, _) in kernels.items():
        assert any("GMMA.SP" in line and "gsb0" not in line for line in instructions), name


def test_the_registers_that_warpgroups_trade_are_there(kernels):
    """Two warpgroups would wait forever for more than the third gives up."""
    trades = 0
    for name, (instructions, registers) in kernels.items():
        asked = dict(re.findall(r"USETMAXREG\.(\w+).* (0x\w+)", "\n".join(instructions)))
        if asked:
            trades += 1
            assert int(asked["DEALLOC"], 16) + 2 * int(asked["TRY_ALLOC"], 16) <= 3 * registers, (
                name
            )
    assert trades
