"""Many tensors and large batches on the fake driver: which calls they take, and which they save."""

import pytest


def test_scattered_tensors_take_one_launch_once_the_kernel_is_worth_loading(on_fake):
    on_fake("bulk_on_fake:scattered")


def test_the_kernel_copies_any_view(on_fake):
    on_fake("bulk_on_fake:views")


def test_a_driver_that_cannot_load_the_kernel_copies_one_by_one(on_fake):
    on_fake("bulk_on_fake:without_the_kernel")


def test_a_busy_device_puts_off_loading_the_kernel(on_fake):
    on_fake("bulk_on_fake:busy_device")


def test_a_view_that_reaches_past_its_allocation_is_left_to_the_driver(programs, fake_driver):
    programs.run("bulk_on_fake:past_the_allocation", env=fake_driver)


def test_messages_that_keep_growing_leave_no_trail_of_chunks(on_fake):
    on_fake("bulk_on_fake:growing_messages")


def test_small_pinned_tensors_use_a_large_chunk_on_a_full_heap(on_fake):
    on_fake("bulk_on_fake:nearly_full_of_pinned", TENSORHOP_BUDGET="56MiB")


def test_tensors_that_come_twice_and_are_dropped_do_not_pile_up(on_fake):
    on_fake("bulk_on_fake:short_lived_loans")


def test_weights_that_come_again_stay_mapped_until_their_lender_drops_them(on_fake):
    on_fake("bulk_on_fake:regular_loans", "drop")


def test_they_are_also_closed_when_it_is_killed(on_fake):
    on_fake("bulk_on_fake:regular_loans", "kill")


def test_a_receiver_whose_stream_is_behind_does_not_escape_the_limit_on_bytes(on_fake):
    on_fake("bulk_on_fake:slow_stream")


def test_new_workers_use_the_chunks_that_are_registered_already(on_fake):
    on_fake("bulk_on_fake:epochs")


def test_forked_workers_keep_no_batch_that_was_dropped_before_they_started(on_fake):
    on_fake("pinned_epochs.py")


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("queues", ["torch", "tensorhop"])
def test_a_pin_thread_copies_only_what_is_not_its_alone(on_fake, method, queues):
    on_fake("pinning_loader.py", method, queues, "fake")
