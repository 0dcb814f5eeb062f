"""Launchers that disagree with the script, and containers that contradict their machine."""

import pytest

from ddpdoctor.evidence import Accelerator, AllReduced, DeviceChosen, Peers, PortInUse, Surveyed
from ddpdoctor.evidence.survey import Tools

from .building import Run
from .expecting import CheckExamples
from .records import MIB, MODEL, crash, node

REDUCED = AllReduced("nccl", 4 * MIB, seconds=0.002)


def container(**fields):
    return Run("env").add(Surveyed(node(**fields)), Tools("works"))


def cluster(*others, reduced=(REDUCED,), error=""):
    return container().add(Peers(3, [node(), *others], 60.0, error), *reduced)


def ranks_on_devices(count):
    run = Run("rehearse", ranks=2, real_ranks=8).add(Accelerator("cuda", False, count, True))
    for rank in range(2):
        run.add(DeviceChosen(rank, True, rank, MODEL), rank=rank)
    return run.trains()


class TestLaunchConfig(CheckExamples):
    check = "launch-config"

    def test_finds_the_launchers_argument_in_place_of_the_crash(self):
        rejected = crash("SystemExit", "unrecognized: --local-rank=0", kind="launcher-argument")
        self.assert_found(
            Run(ranks=2).add(rejected), "error", MODEL, '"--local-rank", "--local_rank"'
        )

    @pytest.mark.parametrize(
        ("error", "message", "name"),
        [
            ("KeyError", "'LOCAL_RANK'", "LOCAL_RANK"),
            ("ValueError", "environment variable MASTER_ADDR expected, but not set", "MASTER_ADDR"),
        ],
    )
    def test_finds_a_variable_that_nothing_sets(self, error, message, name):
        run = Run(ranks=2).add(crash(error, message))
        self.assert_found(run, "error", MODEL, f"the ranks need {name}")

    def test_finds_a_port_in_use(self):
        run = Run("rehearse", ranks=2).add(PortInUse(29500, MODEL)).trains()
        self.assert_found(run, "error", MODEL, "port 29500")

    def test_finds_more_ranks_than_real_devices(self):
        self.assert_found(ranks_on_devices(2), "warning", None, "8 ranks", "--nproc-per-node 2")

    @pytest.mark.parametrize(
        ("variables", "fields", "severity", "words"),
        [
            ({"NCCL_SOCKET_IFNAME": "ib"}, {}, "error", "matches no network interface"),
            ({"NCCL_SOCKET_IFNAME": "^lo,eth"}, {}, "error", "matches no network interface"),
            ({"GLOO_SOCKET_IFNAME": "eth"}, {}, "error", "Name one of lo, eth0"),
            ({"HCCL_SOCKET_IFNAME": "ib"}, {}, "warning", "matches no network interface"),
            ({"NCCL_IB_HCA": "mlx5"}, {}, "warning", "set up for InfiniBand"),
            ({"NCCL_IB_DISABLE": "1"}, {"has_infiniband": True}, "note", "InfiniBand unused"),
            ({"ASCEND_RT_VISIBLE_DEVICES": "1,0"}, {}, "error", "Write 0,1."),
            ({"CUDA_VISIBLE_DEVICES": "0,1,7"}, {}, "warning", "torch sees only 2"),
            ({}, {"torch": "", "torch_error": "no libcudnn"}, "error", "torch fails: no libcudnn"),
            ({}, {"built_for": "", "devices": []}, "warning", "Install a CUDA build"),
            ({}, {"built_for": "13.0"}, "error", "needs CUDA 13.0, but the driver ends at 12.6"),
            ({}, {"unsupported": ["12.0"]}, "error", "no code for a GPU of capability 12.0"),
            ({}, {"local_ranks": 4}, "error", "4 ranks share 2 devices"),
        ],
    )
    def test_finds_a_container_that_contradicts_itself(self, variables, fields, severity, words):
        self.assert_found(container(variables=variables, **fields), severity, None, words)

    @pytest.mark.parametrize(
        ("fields", "severity", "words"),
        [
            ({"torch": "2.6.0"}, "error", "has: 2.7.1: ranks 0-1 (node0)\nhas: 2.6.0: rank 2"),
            ({"driver": "570.10"}, "warning", "differ in the driver"),
            ({"open_file_limit": 1024}, "note", "differ in the open-file limit"),
        ],
    )
    def test_finds_the_node_that_differs(self, fields, severity, words):
        self.assert_found(cluster(node(1), node(2, **fields)), severity, None, words)

    def test_finds_a_rank_that_does_not_answer(self):
        self.assert_found(cluster(node(2), reduced=()), "error", None, "rank 1 did not answer")

    def test_finds_a_store_that_cannot_be_reached(self):
        self.assert_found(cluster(error="timed out", reduced=()), "error", None, "MASTER_ADDR")

    @pytest.mark.parametrize(
        ("reduced", "why"),
        [([AllReduced("nccl", MIB, error="no route")], "no route"), ([], "it hung or crashed")],
    )
    def test_finds_an_all_reduce_that_fails(self, reduced, why):
        run = cluster(node(1), node(2), reduced=reduced)
        self.assert_found(run, "error", None, f"the all-reduce failed: {why}")

    @pytest.mark.parametrize(
        "fields",
        [
            {"variables": {"NCCL_SOCKET_IFNAME": "eth", "GLOO_SOCKET_IFNAME": "eth0"}},
            {"variables": {"NCCL_SOCKET_IFNAME": "^lo,docker"}},
            {"variables": {"NCCL_IB_HCA": "mlx5", "NCCL_IB_DISABLE": "1"}},
            {"variables": {"CUDA_VISIBLE_DEVICES": "1,0"}},
            {"built_for": "12.8"},
        ],
    )
    def test_passes_settings_that_fit(self, fields):
        self.assert_passes(container(**fields))

    def test_passes_like_nodes(self):
        report = self.assert_passes(cluster(node(1), node(2)))
        assert ("ranks", "3 of 3 answered, on 3 hosts") in report.run
        assert ("reduce", "4 MiB by nccl: 2.0 ms") in report.run

    def test_passes_a_device_for_each_rank(self):
        self.assert_passes(ranks_on_devices(8))
