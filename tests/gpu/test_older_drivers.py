"""Drivers and platforms that lack something, and GPUs that fail."""

from pathlib import Path

import pytest
import tensorhop
from support.drivers import NEWER_FUNCTIONS, found_first


@pytest.fixture(scope="module")
def without_nvml(fake_driver, tmp_path_factory):
    folder = tmp_path_factory.mktemp("no-nvml")
    (folder / "libcuda.so.1").symlink_to(Path(fake_driver["LD_LIBRARY_PATH"], "libcuda.so.1"))
    # The loader refuses it, and does not go on to this machine's own.
    (folder / "libnvidia-ml.so.1").write_text("not a library")
    return {"LD_LIBRARY_PATH": str(folder)}


def test_no_call_waits_for_the_device(on_fake, old):
    log = on_fake("older_drivers:calls_behind_a_kernel", **old)
    assert "cuCtxSynchronize" in {function for _, function, _ in log}


def test_a_capture_begins_only_when_the_wait_for_the_device_has_ended(on_fake, old):
    on_fake("older_drivers:capture_behind_a_wait", **old)


def test_no_wait_for_a_device_begins_after_the_call_that_asked_for_it(on_fake, old):
    on_fake("older_drivers:captures_that_nobody_announces", **old)


def test_a_process_exits_though_its_device_never_ends(on_fake, old):
    on_fake("older_drivers:exit_behind_a_wait", **old)


def test_a_forked_child_does_without_the_waiting_thread(on_fake, old):
    on_fake("older_drivers:fork_behind_a_wait", **old)


@pytest.mark.parametrize(
    "program", ["other_device", "announced_capture", "foreign_context_and_capture", "strided_views"]
)
def test_the_rest_works_on_an_old_driver(on_fake, old, program):
    on_fake(f"fake_driver:{program}", **old)


@pytest.mark.parametrize("code", [214, 220, 226, 700, 721, 810, 911])
def test_a_sender_whose_gpu_has_failed_blocks_nobody(on_fake, code):
    on_fake("older_drivers:failed_sender", code)


@pytest.mark.parametrize("is_old", [False, True])
def test_a_receiver_whose_gpu_has_failed_still_lets_go(on_fake, old, is_old):
    on_fake("older_drivers:failed_receiver", **old if is_old else {})


@pytest.mark.parametrize(
    "lacking", ["cuMemHostRegister_v2", "cuMemHostGetDevicePointer_v2", "cuStreamWriteValue64_v2"]
)
@pytest.mark.parametrize("program", ["stream_order", "killed_and_exited_senders"])
def test_streams_stay_in_order_where_the_device_cannot_write_to_the_host(on_fake, lacking, program):
    log = on_fake(f"fake_driver:{program}", FAKE_CUDA_UNSUPPORTED=lacking)
    assert "cuLaunchHostFunc" in {function for _, function, _ in log}


def test_what_cannot_be_pinned_arrives_pageable_with_a_warning(on_fake):
    on_fake("older_drivers:pinning_refused", FAKE_CUDA_UNSUPPORTED="cuMemHostRegister_v2")


def test_a_broken_installation_is_not_called_a_bad_fork(on_fake):
    on_fake("older_drivers:broken_installation")


def test_a_child_that_imports_tensorhop_after_a_bad_fork_is_told_of_it(on_fake):
    on_fake("late_import.py")


def test_a_driver_that_comes_between_two_forks_is_noticed(on_fake):
    on_fake("late_driver.py")


def test_devices_are_counted_without_nvml_and_forking_stays_safe(on_fake, without_nvml):
    on_fake("older_drivers:count_without_nvml", **without_nvml)


def test_devices_are_counted_without_nvml_in_a_child_that_cannot_use_them(on_fake, without_nvml):
    on_fake("older_drivers:count_after_a_bad_fork", **without_nvml)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "program",
    [
        ("calls_behind_a_kernel.py",),
        ("side_stream_reader.py", ""),
        ("side_stream_reader.py", "tensorhop.share"),
        ("graph_capture.py",),
    ],
)
def test_a_real_gpu_does_without_the_newer_functions(programs, real_without, program):
    programs.run(*program, env=real_without(*NEWER_FUNCTIONS))


@pytest.mark.gpu
@pytest.mark.parametrize("lacking", ["cuMemHostRegister_v2", "cuStreamWriteValue64_v2"])
@pytest.mark.parametrize(
    "program", [("pending_write.py", "tensor"), ("failed_kernel.py",), ("killed_sender.py",)]
)
def test_a_real_gpu_does_without_writing_to_the_host(programs, real_without, lacking, program):
    programs.run(*program, env=real_without(lacking))


@pytest.mark.gpu
def test_real_devices_are_counted_without_nvml(programs, tmp_path):
    (tmp_path / "libnvidia-ml.so.1").write_text("not a library")
    programs.run("count_without_nvml.py", tensorhop.cuda.device_count(), env=found_first(tmp_path))


@pytest.mark.gpu
@pytest.mark.parametrize("allocator", ["", "expandable_segments:True", "backend:cudaMallocAsync"])
def test_record_stream_takes_a_received_tensor(programs, allocator):
    programs.run("recorded_stream.py", env={"PYTORCH_CUDA_ALLOC_CONF": allocator})
