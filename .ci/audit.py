"""Fail unless a wheel is what `make wheel` promises: `audit.py ARCH WHEEL`.

`auditwheel show` succeeds whatever it finds, so this judges its report.
"""

import json
import re
import subprocess
import sys
import zipfile

GLIBC_MINOR = 28
FILES = (
    *("tensorhop/py.typed", "tensorhop/_native.pyi", "tensorhop/_native.abi3.so"),
    *("_tensorhop_startup.py", "/platlib/tensorhop_startup.pth"),
)


def faults(arch, wheel):
    command = [sys.executable, "-m", "auditwheel", "show", "--json", wheel]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    found, promised = report["overall_tag"], f"manylinux_2_{GLIBC_MINOR}_{arch}"
    print(f"auditwheel: {wheel} is consistent with {found}")
    tag = re.fullmatch(rf"manylinux_2_(\d+)_{arch}", found)
    if not tag or int(tag[1]) > GLIBC_MINOR:
        yield f"its contents need {found}, and {promised} is promised"
    if not wheel.endswith(f"-cp311-abi3-{promised}.whl"):
        yield f"its name lacks the tags cp311-abi3-{promised}"
    with zipfile.ZipFile(wheel) as archive:
        for name in FILES:
            if not any(found.endswith(name) for found in archive.namelist()):
                yield f"it lacks {name}"


if __name__ == "__main__":
    arch, wheel = sys.argv[1:]
    sys.exit("\n".join(f"{wheel}: {fault}" for fault in faults(arch, wheel)) or None)
