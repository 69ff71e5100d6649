"""Which releases of PyTorch are served, as docs/support.md lists them."""

import re
from typing import Any

OLDEST = (2, 6)
# `.ci/run` tests the oldest and the newest, and `make test-matrix` the others.
NEWEST = (2, 16)


def of(torch: Any) -> tuple[int, ...]:
    """The major and minor number."""
    return tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))


def is_tested(torch: Any) -> bool:
    """Whether the tests run on its minor version. A patch release or a vendor's build counts."""
    return OLDEST <= of(torch) <= NEWEST


def has_all_of(torch: Any, release: tuple[int, int]) -> bool:
    """False for a build from before that release was cut, as those in NVIDIA's containers are."""
    is_early = re.match(r"\d+\.\d+\.0(a|\.dev)", torch.__version__)
    return of(torch) > release or (of(torch) == release and not is_early)
