"""A write reaches only those whom it is meant for, and a message is there when a queue says so."""

import pytest


def test_no_reader_can_write_to_a_stored_or_published_value(on_fake):
    on_fake("readers_on_fake:many_readers")


@pytest.mark.parametrize("protocol", ["dlpack", "interface"])
def test_an_array_that_names_no_stream_has_been_read_when_put_returns(on_fake, protocol):
    on_fake("readers_on_fake:unknown_stream", protocol)


def test_the_drop_in_gives_a_message_that_it_counts(on_fake):
    on_fake("readers_on_fake:drop_in_agrees")


@pytest.mark.real_kernel
def test_a_reader_without_address_space_does_not_take_the_sender_for_dead(on_fake):
    on_fake("readers_on_fake:fence_that_cannot_be_mapped", OPENBLAS_NUM_THREADS="1")


def test_everything_works_again_after_a_reset(on_fake):
    on_fake("device_reset.py")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "program", ["stored_weights.py", "unknown_streams.py", "busy_sender.py", "device_reset.py"]
)
def test_the_same_on_a_real_gpu(programs, program):
    programs.run(program)


@pytest.mark.gpu
def test_jax_donates_what_it_has_just_sent(programs):
    pytest.importorskip("jax")
    programs.run("jax_donation.py", env={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})
