"""`broadcast`, on one host and on two."""

import os
import sys

import pytest
from support import DEADLINE
from support.hosts import can_make_hosts, two_hosts


def test_objects_arrive_whole_as_one_copy_and_writes_stay_private(programs):
    programs.run("broadcasts:objects")


def test_a_failure_on_one_rank_hangs_no_other(programs):
    programs.run("broadcasts:failures")


@pytest.mark.skipif(not can_make_hosts(), reason="needs root and iproute2")
def test_bytes_cross_the_link_once_under_torchrun(programs):
    payload = 32 << 20
    with two_hosts() as hosts:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
        torchrun += ["--nproc-per-node=2", f"--master-addr={hosts[0].address}", "--no-python"]
        nodes = [
            programs.start(
                "torchrun_rank.py", prefix=[*host.prefix, *torchrun, f"--node-rank={number}"]
            )
            for number, host in enumerate(hosts)
        ]
        for node in nodes:
            output, _ = node.communicate(timeout=2.5 * DEADLINE)
            assert node.returncode == 0, output
        for host, peer in (hosts, hosts[::-1]):
            assert payload < host.received() < 1.02 * payload + peer.resent()
            assert host.received("lo") < 0.03 * payload


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_a_chain_of_hosts(programs):
    """Ranks of different users cannot share a heap, so each user counts as a host."""
    programs.run("broadcasts:chain_of_hosts")
