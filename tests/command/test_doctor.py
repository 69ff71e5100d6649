import platform

import pytest
from support import ROOT
from support.command import only_with, report, tensorhop
from tensorhop import cuda
from tensorhop._cli import support
from tensorhop._torch import versions

HOST = (
    "system",
    "memfd",
    "giving back",
    "limits",
    "budget",
    "queues",
    "names",
    "recovery",
    "fork safety",
)
CUDA = ("cuda driver", "cuda pool", "cuda loan", "cuda pairs", "cuda pinning")
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def doctor(folder, env, *more, status=0):
    options = only_with(folder, *more)
    options["env"] |= env
    found = report("doctor", status=status, **options)
    assert found["ok"] == (status == 0)
    for check in found["checks"]:
        assert bool(check["remedy"]) == (check["status"] in ("warning", "failed"))
    return {check["name"]: check for check in found["checks"]}


def having(status, checks):
    return {name for name, check in checks.items() if check["status"] == status}


@pytest.mark.real_kernel
def test_no_gpu_and_no_framework_is_no_failure(tmp_path):
    checks = doctor(tmp_path, NO_GPU)
    assert having("ok", checks) == set(HOST)
    frameworks = {"numpy", "torch", "cupy", "jax"}
    assert having("skipped", checks) == {*CUDA, "warm starts", "TENSORHOP=1", *frameworks}


@pytest.mark.real_kernel
def test_cuda_is_shared_both_ways_with_no_framework(tmp_path, fake_driver):
    log = tmp_path / "driver.log"
    checks = doctor(tmp_path, {**fake_driver, "FAKE_CUDA_LOG": str(log)})
    assert having("ok", checks) == {*HOST, *CUDA}
    callers = {}
    for pid, function, *_ in map(str.split, log.read_text().splitlines()):
        callers.setdefault(function, set()).add(pid)
    assert "VIOLATION" not in callers
    assert callers["cuMemImportFromShareableHandle"] - callers["cuMemExportToShareableHandle"]
    assert callers["cuIpcOpenMemHandle_v2"] - callers["cuIpcGetMemHandle"]


def test_a_full_gpu_fails_only_what_needs_its_memory(tmp_path, fake_driver):
    checks = doctor(tmp_path, {**fake_driver, "FAKE_CUDA_MEMORY": "4096"}, status=1)
    assert having("failed", checks) == {"cuda pool", "cuda loan", "cuda pinning"}
    assert "OUT_OF_MEMORY" in checks["cuda pool"]["detail"]


@pytest.mark.real_kernel
def test_a_driver_that_is_too_old_or_cannot_pin_is_a_warning(tmp_path, fake_driver):
    lacks = {"FAKE_CUDA_VERSION": "11080", "FAKE_CUDA_UNSUPPORTED": "cuMemHostRegister_v2"}
    checks = doctor(tmp_path, {**fake_driver, **lacks})
    assert having("warning", checks) == {"cuda driver", "cuda pinning"}
    assert {"cuda pool", "cuda loan"} <= having("ok", checks)


@pytest.mark.parametrize(
    ("function", "answer", "named"),
    [
        ("release", "4.15.0-213-generic", "Linux 4.15"),
        ("libc_ver", ("glibc", "2.27"), "glibc 2.27"),
        ("libc_ver", ("", ""), "other than glibc"),
        ("machine", "ppc64le", "ppc64le"),
    ],
)
def test_a_system_that_is_not_supported_is_named(monkeypatch, function, answer, named):
    monkeypatch.setattr(platform, "version", lambda: "#1 SMP")
    monkeypatch.setattr(platform, function, lambda: answer)
    status, detail = support.system()
    assert status == "warning" and named in detail


def test_the_doctor_and_the_page_of_what_is_supported_agree():
    rows = [line.split("|") for line in (ROOT / "docs/support.md").read_text().splitlines()]
    listed = {row[1].strip(): row[2].strip() for row in rows if len(row) == 5}
    first, last = map(support.dotted, support.PYTHONS)
    newest = support.dotted(versions.NEWEST)
    assert listed["Python"] == f"CPython {first} to {last}"
    assert listed["PyTorch"].startswith(f"{support.dotted(versions.OLDEST)} to {newest}")
    assert f"(CUDA {support.dotted(support.OLDEST_CUDA)})" in listed["NVIDIA driver"]
    assert listed["Kernel"] == f"Linux {support.dotted(support.OLDEST_LINUX)} or later"
    assert listed["C library"] == f"glibc {support.dotted(support.OLDEST_GLIBC)} or later"
    assert listed["Processor"].replace("-", "_") == ", ".join(support.PROCESSORS)


@pytest.mark.real_kernel
def test_frameworks_are_tried_and_a_crash_is_a_finding(tmp_path, fake_driver):
    options = only_with(tmp_path, "numpy")
    (tmp_path / "site/torch.py").write_text("print('chatter'); __version__ = '2.4.1+cpu'")
    (tmp_path / "site/jax.py").write_text("import signal; signal.raise_signal(signal.SIGKILL)")
    options["env"] |= {**fake_driver, **NO_GPU, "TENSORHOP_BUDGET": "100TiB"}
    checks = {check["name"]: check for check in report("doctor", status=1, **options)["checks"]}
    assert checks["numpy"]["status"] == "ok"
    assert "no visible GPU" in checks["cuda driver"]["detail"]
    assert having("warning", checks) == {"torch", "budget", "warm starts"}
    assert "numpy is not an installed package" in checks["warm starts"]["detail"]
    assert having("failed", checks) == {"jax"}
    assert "signal 9" in checks["jax"]["detail"]


def test_the_table_gives_cause_and_remedy_as_text(tmp_path):
    options = only_with(tmp_path)
    options["env"] |= {**NO_GPU, "TENSORHOP_BUDGET": "[red]lots[/] :smile:"}
    lines = [line.split() for line in tensorhop("doctor", status=1, **options).stdout.splitlines()]
    failure = next(at for at, words in enumerate(lines) if words[:2] == ["limits", "failed"])
    assert '"[red]lots[/] :smile:"' in " ".join(lines[failure])
    assert lines[failure + 1][0] == "remedy"
    assert ["budget", "skipped", "needs", "limits"] in lines
    assert lines[-1] == ["Failed:", "limits."]


@pytest.mark.gpu
def test_a_real_gpu_passes(tmp_path):
    needs_two = {"cuda pairs"} if cuda.device_count() < 2 else set()
    assert having("ok", doctor(tmp_path, {})) == {*HOST, *CUDA} - needs_two
