"""Shared memory, file descriptors, memory and CPUs, projected to the real job."""

import pytest

from ddpdoctor.evidence import Accelerator, Growth, Holding, Surveyed
from ddpdoctor.evidence.survey import Tools

from .building import Run, spawned, with_workers
from .expecting import CheckExamples
from .records import (
    BATCH_LOOP,
    DATASET_INIT,
    DECODING,
    GETITEM,
    GIB,
    LOADER,
    MIB,
    crash,
    failure,
    node,
)

STAND_IN = Accelerator("cuda", simulated=True, count=2, initialised=False)
DOCKER_SHM = {"shm_size": 64 * MIB, "shm_free": 64 * MIB}
SHM_FULL = "unable to write to file </torch_91_3_0>: No space left on device (28)"


def run_in_docker(batch_size_in_mib, ranks=1, **facts):
    run = Run(ranks=ranks, **DOCKER_SHM)
    run.loader(**facts).batches_have(tensor_bytes=batch_size_in_mib * MIB)
    return run


class TestShmTooSmall(CheckExamples):
    check = "shm-too-small"

    def test_finds_batches_in_flight_that_do_not_fit(self):
        sums = "16 MiB a batch x 5 (2 workers x 2 prefetched + 1 in use) = 80 MiB"
        finding = self.assert_found(run_in_docker(16), "error", LOADER, sums, "--shm-size=128m")
        assert finding.evidence["needed_bytes"] == 80 * MIB

    def test_finds_that_the_ranks_of_a_node_add_up(self):
        self.assert_found(run_in_docker(8, ranks=2), "error", LOADER, "x 2 on each node = 80 MiB")

    def test_finds_the_tensors_that_spawning_shares(self):
        run = run_in_docker(1, method="spawn")
        run.loaders[0].inventory.holdings = [Holding("dataset.images", "tensor", 100 * MIB)]
        self.assert_found(run, "error", LOADER, "100 MiB of tensors in the dataset")

    def test_finds_a_warning_where_pinning_empties_it(self):
        self.assert_found(run_in_docker(16, pin_memory=True), "warning", LOADER, "too small")

    def test_finds_a_warning_where_only_two_loaders_together_fill_it(self):
        run = run_in_docker(8)
        run.loader("val_loader").batches_have(tensor_bytes=7 * MIB)
        self.assert_found(run, "warning", LOADER, "needs: train_loader", "needs: val_loader")

    @pytest.mark.parametrize(("where", "severity"), [(with_workers, "error"), (spawned, "warning")])
    def test_finds_it_in_place_of_the_workers_error(self, where, severity):
        run = run_in_docker(1)
        run.loaders[0].fails(failure("RuntimeError", SHM_FULL, at=None), where, stage="collate")
        self.assert_found(run, severity, LOADER, "No space left on device")

    def test_finds_it_in_place_of_the_death_of_a_paddle_worker(self):
        run = run_in_docker(16, framework="paddle")
        death = failure("SIGBUS", "Bus error", at=None)
        run.loaders[0].fails(death, with_workers, outcome="crash", stage="send")
        self.assert_found(run, "error", LOADER, "SIGBUS", "use_shared_memory=False")

    def test_finds_dockers_default_in_a_container(self):
        run = Run("env", **DOCKER_SHM).add(Surveyed(node(shm_size=64 * MIB)), Tools("works"))
        self.assert_found(run, "warning", None, "/dev/shm is only 64 MiB", "--shm-size=8g")

    @pytest.mark.parametrize(
        ("mebibytes", "facts"),
        [
            pytest.param(12, {}, id="just fits"),
            pytest.param(100, {"workers": 0}, id="no workers"),
            pytest.param(100, {"framework": "paddle", "uses_shared_memory": False}, id="unused"),
            pytest.param(16, {"length": 12}, id="three batches in all"),
        ],
    )
    def test_passes_batches_that_never_fill_it(self, mebibytes, facts):
        self.assert_passes(run_in_docker(mebibytes, **facts))

    def test_passes_a_system_without_a_limit(self):
        run = Run(shm_size=None, shm_free=None)
        run.loader().batches_have(tensor_bytes=GIB)
        self.assert_passes(run)


def loop_that_keeps(resource, per_turn, turns_seen, turns, now=0, limit=0, **options):
    run = Run("rehearse", **options).trains()
    return run.add(Growth(resource, BATCH_LOOP, per_turn, turns_seen, turns, now, limit, ["kept"]))


class TestFdExhaustion(CheckExamples):
    check = "fd-exhaustion"
    NO_DESCRIPTORS = "[Errno 24] Too many open files"

    def test_finds_batches_of_too_many_tensors(self):
        run = Run()
        run.loader().batches_have(tensors=300)
        self.assert_found(run, "error", LOADER, "300 tensors a batch", "= 1,220", "file_system")

    @pytest.mark.parametrize(("kept", "severity"), [(1, "warning"), (3, "error")])
    def test_finds_files_left_open_and_is_sure_once_no_cache_explains_them(self, kept, severity):
        run = Run()
        run.loader(length=10_000).batches_have(open_files=lambda at: 20 + 4 * kept * at.number)
        self.assert_found(run, severity, GETITEM, f"{kept} kept for each sample x 5,000 samples")

    def test_finds_it_in_place_of_the_errors_of_the_worker_and_the_receiver(self):
        run = Run()
        loader = run.loader().fails(failure("OSError", self.NO_DESCRIPTORS))
        loader.fails(failure("EOFError", "", at=None), spawned, stage="receive")
        self.assert_found(run, "error", DECODING, "Too many open files", "1,024 (ulimit -n)")

    @pytest.mark.parametrize(("seen", "severity"), [(20, "warning"), (300, "error")])
    def test_finds_a_loop_that_keeps_batches(self, seen, severity):
        run = loop_that_keeps("descriptors", 2, seen, 5000, now=24 + 2 * seen, limit=1024)
        self.assert_found(run, severity, BATCH_LOOP, "at about turn 500", "fills: kept")

    def test_finds_the_loop_in_place_of_its_crash(self):
        run = loop_that_keeps("descriptors", 2, 20, None, now=64, limit=1024)
        run.add(crash("RuntimeError", "received 0 items of ancdata", at=BATCH_LOOP))
        self.assert_found(run, "error", BATCH_LOOP, "this loop runs out")

    def test_finds_a_crash_outside_any_loop(self):
        run = Run().add(crash("OSError", self.NO_DESCRIPTORS, at=DATASET_INIT))
        self.assert_found(run, "error", DATASET_INIT, "the job runs out of file descriptors")

    def test_passes_many_tensors_that_are_shared_by_name(self):
        run = Run()
        run.loader().batches_have(tensors=300).inventory.shares_by_descriptor = False
        self.assert_passes(run)

    def test_passes_a_bounded_cache_of_open_files(self):
        run = Run()
        run.loader(length=10_000).batches_have(open_files=lambda at: min(20 + 4 * at.number, 52))
        self.assert_passes(run)

    def test_passes_a_loop_that_ends_before_the_limit(self):
        self.assert_passes(loop_that_keeps("descriptors", 2, 20, 400, now=64, limit=1024))


def run_holding(kind, size, **facts):
    run = Run(memory_limit=16 * GIB, memory_source="the container")
    loader, holding = run.loader(**facts), Holding("dataset.index", kind, size, 10**6)
    holding.place = DATASET_INIT
    (loader.inspected[0].caches if kind == "cache" else loader.inventory.holdings).append(holding)
    return run


class TestWorkerMemoryGrowth(CheckExamples):
    check = "worker-memory-growth"

    @pytest.mark.parametrize(
        ("kind", "size", "facts", "severity", "words"),
        [
            ("objects", GIB, {}, "warning", "1,000,000 Python objects"),
            ("objects", 5 * GIB, {"workers": 4}, "error", "5 GiB x 4 workers = 20 GiB more"),
            ("array", GIB, {}, "note", "forked workers share it"),
            ("array", GIB, {"method": "spawn"}, "warning", "spawn pickles a copy"),
            ("memmap", GIB, {}, "warning", "Pickle reads the whole mapped file"),
            ("cache", 9 * GIB, {"workers": 0}, "warning", "grows with each sample"),
            ("cache", 5 * GIB, {"persistent": True}, "warning", "5 GiB x 2 workers"),
        ],
    )
    def test_finds_what_each_worker_copies(self, kind, size, facts, severity, words):
        run = run_holding(kind, size, **facts)
        self.assert_found(run, severity, DATASET_INIT, "dataset.index", "the container", words)

    def test_finds_a_loop_that_keeps_its_graphs(self):
        run = loop_that_keeps("memory", MIB, 40, 50_000, ranks=2)
        self.assert_found(run, "warning", BATCH_LOOP, "1 MiB x 50,000 turns x 2 ranks", ".item()")

    @pytest.mark.parametrize(
        ("kind", "size", "facts"),
        [
            pytest.param("objects", 100 * MIB, {}, id="small"),
            pytest.param("objects", 5 * GIB, {"workers": 0}, id="no workers"),
            pytest.param("tensor", 5 * GIB, {}, id="shared tensor"),
            pytest.param("cache", 5 * GIB, {}, id="cache that ends with the epoch"),
        ],
    )
    def test_passes_what_fits_or_is_not_copied(self, kind, size, facts):
        self.assert_passes(run_holding(kind, size, **facts))

    @pytest.mark.parametrize(("seen", "turns"), [(5, 10**6), (40, 100)])
    def test_passes_a_loop_that_is_settling_or_short(self, seen, turns):
        self.assert_passes(loop_that_keeps("memory", MIB, seen, turns))


class TestCpuOversubscribed(CheckExamples):
    check = "cpu-oversubscribed"

    def test_finds_the_workers_of_all_real_ranks_on_a_node(self):
        run = Run(ranks=2, real_ranks=16, nodes=2, cpus=8, cpus_source="the container")
        run.loader()
        self.assert_found(
            run, "note", LOADER, "16 workers (2 x 8 ranks) on 8 CPUs", "num_workers=1", "container"
        )
        assert run.diagnose(fail_on="warning").verdict == "pass"

    def test_passes_a_job_that_is_meant_for_another_machine(self):
        run = Run(cpus=1).add(STAND_IN)
        run.loader()
        self.assert_passes(run)

    def test_passes_workers_that_wait(self):
        run = Run(cpus=1)
        run.loader(workers=4).batches_have(load_seconds=0.3, cpu_seconds=0.01)
        self.assert_passes(run)

    def test_passes_one_worker_for_each_cpu_in_loaders_that_take_turns(self):
        run = Run(cpus=2)
        run.loader()
        run.loader("val_loader")
        self.assert_passes(run)


class TestSlowLoader(CheckExamples):
    check = "slow-loader"

    def test_finds_a_loader_that_waits(self):
        run = Run()
        run.loader().batches_have(load_seconds=0.8, collate_seconds=0)
        self.assert_found(
            run, "note", GETITEM, "10.0 samples a second", "5.0/s with 1", "local disk"
        )

    def test_finds_the_line_that_computes(self):
        run = Run()
        inspected = run.loader().batches_have(load_seconds=0.8, cpu_seconds=0.8).inspected[0]
        inspected.busiest, inspected.busiest_share = DECODING, 0.9
        self.assert_found(run, "note", DECODING, "takes 90% of it", "once, before training")

    def test_finds_no_use_for_more_workers_where_the_cpus_are_taken(self):
        run = Run(cpus=2)
        run.loader().batches_have(load_seconds=0.8, cpu_seconds=0.8)
        self.assert_found(run, "note", GETITEM, "Ask for more CPUs")

    def test_finds_computing_in_the_main_process_on_any_machine(self):
        run = Run().add(STAND_IN)
        run.loader(workers=0).batches_have(load_seconds=0.8, cpu_seconds=0.8)
        self.assert_found(run, "note", GETITEM, "Give it workers")

    def test_passes_workers_that_will_compute_on_another_machine(self):
        run = Run().add(STAND_IN)
        run.loader().batches_have(load_seconds=0.8, cpu_seconds=0.8)
        self.assert_passes(run)

    def test_passes_slow_batches_that_enough_workers_make_up_for(self):
        run = Run()
        run.loader(workers=4).batches_have(load_seconds=0.3)
        self.assert_passes(run)
