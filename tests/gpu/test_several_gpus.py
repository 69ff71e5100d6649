"""Machines with several GPUs, which may or may not reach each other's memory."""

import pytest
import tensorhop

PAIRS = "from tensorhop._cli.cuda_probes import pairs\nassert pairs()[0] == 'ok'"


def test_a_peer_has_access_to_the_pool(on_fake):
    on_fake("peers_on_fake:peers_have_access", FAKE_CUDA_PEERS="1")


def test_a_peer_without_access_is_an_error_once_it_is_in_use(on_fake):
    on_fake("peers_on_fake:access_is_refused", FAKE_CUDA_PEERS="1")


def test_each_visible_mig_instance_is_counted(on_fake):
    names = [f"MIG-fa0{n}c0da-0000-4000-8000-00000000000{n}" for n in range(2)]
    on_fake("peers_on_fake:count", 2, CUDA_VISIBLE_DEVICES=",".join(names))


@pytest.mark.gpu
@pytest.mark.parametrize("options", ["", "max_split_size_mb:64,expandable_segments:False"])
def test_without_peers_pytorch_gets_an_expandable_segment_and_keeps_its_options(programs, options):
    programs.run("without_peers.py", env={"PYTORCH_CUDA_ALLOC_CONF": options})


@pytest.mark.gpu
def test_a_received_tensor_goes_to_every_other_gpu_and_back(programs):
    if tensorhop.cuda.device_count() < 2:
        pytest.skip("only one GPU")
    programs.run_source(PAIRS)
