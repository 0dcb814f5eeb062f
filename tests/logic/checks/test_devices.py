"""Accelerators in workers, processes and threads, and the device that each rank takes."""

import pytest

from ddpdoctor.evidence import (
    Accelerator,
    DeviceChosen,
    DeviceInChild,
    DeviceInThread,
    DeviceInWorker,
    HandOff,
    Holding,
)

from .building import Run, everywhere, forked, with_workers
from .expecting import CheckExamples
from .records import (
    DATASET_INIT,
    DECODING,
    LOADER,
    MIB,
    MODEL,
    STEP,
    collective,
    crash,
    failure,
    library,
    line,
)

REFUSED = "Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, ..."
TABLE = Holding("dataset.table", "device", MIB, device="cuda:0", place=DATASET_INIT)
HANDING_OVER, IN_CHILD = line(60), line(24, "save")


def run_on(kind="cuda", command="check", *, simulated=True, initialised=True, count=8, **options):
    return Run(command, **options).add(Accelerator(kind, simulated, count, initialised))


def uses_cuda(loader, stage="sample", refused_in=lambda trial: False, held=""):
    def use(trial):
        refused = refused_in(trial)
        return DeviceInWorker(loader.key, trial.id, "cuda", True, stage, [DECODING], refused, held)

    loader.records_in(with_workers, use)
    return loader.fails(failure("RuntimeError", REFUSED, simulated=True), refused_in, stage=stage)


class TestDeviceInWorker(CheckExamples):
    check = "device-in-worker"

    @pytest.mark.parametrize(
        ("stage", "who"),
        [
            ("sample", "the dataset"),
            ("collate", "the collate function to_gpu"),
            ("init", "worker_init_fn"),
        ],
    )
    def test_finds_who_is_refused_in_place_of_the_workers_error(self, stage, who):
        run = run_on()
        uses_cuda(run.loader(collate="to_gpu", default_collate=False), stage, forked)
        title = f"{who} of train_loader uses CUDA"
        assert self.assert_found(run, "error", DECODING, title, "Cannot re-initialize").simulated

    def test_finds_where_a_stored_tensor_was_put_on_the_device(self):
        run = run_on()
        uses_cuda(run.loader(), refused_in=forked, held=TABLE.path).inventory.holdings = [TABLE]
        self.assert_found(
            run, "error", DATASET_INIT, "dataset.table is on cuda:0", "used at: train.py:14"
        )

    def test_finds_it_from_the_error_of_a_real_device_alone(self):
        run = run_on(simulated=False)
        error = failure("RuntimeError", "CUDA error: initialization error")
        run.loader().fails(error, forked).inventory.holdings = [TABLE]
        assert not self.assert_found(run, "error", DATASET_INIT, "dataset.table").simulated

    @pytest.mark.parametrize(
        ("facts", "words"),
        [
            ({"method": "spawn"}, "a CUDA context of its own"),
            ({"workers": 0}, "works without workers"),
        ],
    )
    def test_finds_a_warning_where_the_job_does_not_fork(self, facts, words):
        run = run_on()
        uses_cuda(run.loader(**facts), refused_in=forked)
        self.assert_found(run, "warning", DECODING, words)

    @pytest.mark.parametrize(("persistent", "severity"), [(False, "error"), (True, "warning")])
    def test_finds_workers_that_would_be_forked_too_late_next_epoch(self, persistent, severity):
        run = run_on()
        uses_cuda(run.loader(persistent=persistent))
        self.assert_found(run, severity, DECODING, "uses CUDA")

    def arriving(self, method):
        run = run_on()
        loader = run.loader(method=method)
        loader.records_in(
            lambda trial: trial.workers and not forked(trial),
            lambda trial: DeviceInWorker(
                loader.key, trial.id, "cuda", True, "start", [DECODING], False, on_arrival=True
            ),
        )
        return run

    def test_finds_the_line_that_each_spawned_worker_runs_on_arrival(self):
        self.assert_found(self.arriving("spawn"), "warning", DECODING, "as it starts")

    def test_passes_forked_workers_whatever_spawned_ones_do_on_arrival(self):
        self.assert_passes(self.arriving("fork"))

    def test_passes_a_job_that_moves_its_batches_in_the_loop(self):
        run = run_on()
        run.loader(pin_memory=True)
        assert ("devices", "a stand-in for CUDA") in self.assert_passes(run).run


class TestPinnedDeviceTensor(CheckExamples):
    check = "pinned-device-tensor"

    def test_finds_device_tensors_in_a_pinning_loader(self):
        run = run_on()
        message = "cannot pin 'torch.cuda.FloatTensor' only dense CPU tensors can be pinned"
        pinning = library("torch/utils/data/_utils/pin_memory.py", "pin_memory")
        error = failure("RuntimeError", message, at=None, inside=pinning, simulated=True)
        loader = run.loader(pin_memory=True, workers=0).fails(error, everywhere, stage="pin")
        loader.inventory.holdings = [TABLE]
        finding = self.assert_found(run, "error", LOADER, "source: dataset.table is on cuda:0")
        assert finding.simulated

    def test_passes_cpu_tensors_in_a_pinning_loader(self):
        run = run_on()
        loader = run.loader(pin_memory=True, workers=0)
        loader.inventory.holdings = [Holding("dataset.table", "tensor", MIB)]
        self.assert_passes(run)


def hands_over(kind, via, method="", version="", tensors=("result",), simulated=True):
    given = HandOff(via, kind, simulated, HANDING_OVER, method, list(tensors), version)
    return run_on(kind, simulated=simulated).add(given)


class TestDeviceInSubprocess(CheckExamples):
    check = "device-in-subprocess"

    def test_finds_a_tensor_that_a_forked_child_uses_in_place_of_its_crash(self):
        run = hands_over("cuda", "process", "fork")
        run.add(DeviceInChild("cuda", True, [IN_CHILD], HANDING_OVER), pid=7)
        run.add(crash("RuntimeError", REFUSED, at=IN_CHILD, main=False), pid=7)
        self.assert_found(
            run, "error", HANDING_OVER, "the CUDA tensor in result", "used at: train.py:24"
        )

    def test_finds_a_forked_child_from_the_error_of_a_real_device_alone(self):
        run = hands_over("cuda", "process", "fork", tensors=(), simulated=False)
        run.add(crash("RuntimeError", REFUSED, at=IN_CHILD, main=False), pid=7)
        self.assert_found(run, "error", IN_CHILD, "started at: train.py:60", "Spawn this process")

    @pytest.mark.parametrize(
        ("handing", "severity", "words"),
        [
            (("cuda", "queue", "spawn"), "note", "is put on a queue"),
            (("cuda", "process", "fork"), "note", "the child was not seen to use it"),
            (("npu", "queue", "spawn", "2.7.1"), "note", "it works with CANN"),
            (("npu", "queue", "spawn"), "warning", "it fails before torch_npu 7.2.0"),
            (("npu", "queue", "spawn", "2.5.1"), "error", "cannot share it that way"),
            (("npu", "share_memory_"), "error", "is shared with share_memory_()"),
            (("mps", "process", "spawn"), "error", "is handed to a spawned process"),
        ],
    )
    def test_finds_it_as_grave_as_the_device_makes_it(self, handing, severity, words):
        self.assert_found(hands_over(*handing), severity, HANDING_OVER, "result, on", words)

    def test_finds_an_error_where_a_real_npu_refused(self):
        run = hands_over("npu", "queue", "spawn", "2.7.1", simulated=False)
        run.add(crash("RuntimeError", "_share_fd_: only available on CPU", at=HANDING_OVER))
        self.assert_found(run, "error", HANDING_OVER, "effect: RuntimeError: _share_fd_")

    def test_passes_a_forked_child_that_gets_only_cpu_tensors(self):
        self.assert_passes(hands_over("cuda", "process", "fork", tensors=()))

    def test_passes_share_memory_on_cuda(self):
        self.assert_passes(hands_over("cuda", "share_memory_"))


class TestDeviceInThread(CheckExamples):
    check = "device-in-thread"

    def test_finds_a_thread_that_has_not_chosen_its_npu(self):
        run = run_on("npu").add(DeviceInThread(True, "saver", 3, [IN_CHILD]))
        self.assert_found(run, "warning", IN_CHILD, "the thread saver", "torch.npu.set_device(3)")

    def test_finds_the_error_of_a_real_npu_in_place_of_the_threads_crash(self):
        run = run_on("npu", simulated=False)
        run.add(
            crash("RuntimeError", "error code is 107002", at=IN_CHILD, kind="thread", main=False)
        )
        self.assert_found(run, "error", IN_CHILD, "without calling set_device")

    def test_finds_a_note_where_a_real_npu_cannot_be_watched(self):
        run = hands_over("npu", "thread", simulated=False)
        self.assert_found(run, "note", HANDING_OVER, "result, on NPU, is handed to a thread")

    @pytest.mark.parametrize("kind", ["cuda", "npu"])
    def test_passes_a_thread_that_was_not_seen_to_lack_a_device(self, kind):
        self.assert_passes(hands_over(kind, "thread"))


class TestDeviceBinding(CheckExamples):
    check = "device-binding"
    CHOOSING = line(33)

    def choose(self, run):
        for rank in range(2):
            run.add(DeviceChosen(rank, True, rank, self.CHOOSING), rank=rank)
        return run

    def test_finds_ranks_on_one_device_in_place_of_the_crash(self):
        run = run_on("cuda", "rehearse", ranks=2).add_on_every_rank(collective(device="cuda:0"))
        self.choose(run).add(crash("DistBackendError", "Duplicate GPU detected", at=STEP))
        finding = self.assert_found(
            run, "error", STEP, "ranks 0-1 all use cuda:0 for all_reduce", "too late: train.py:33"
        )
        assert finding.simulated

    def test_finds_a_barrier_before_the_choice(self):
        run = run_on("npu", "rehearse", ranks=2)
        self.choose(run.add_on_every_rank(collective("barrier", device="npu:0")))
        self.assert_found(run, "warning", STEP, "barrier before they", "torch.npu.set_device")

    @pytest.mark.parametrize(("nodes", "severity"), [(1, "warning"), (2, "error")])
    def test_finds_the_global_rank_as_the_index(self, nodes, severity):
        run = self.choose(run_on("cuda", "rehearse", ranks=2, real_ranks=4, nodes=nodes)).trains()
        run.add_side_run("nodes", *([DeviceChosen(r, True, 0, self.CHOOSING)] for r in range(2)))
        self.assert_found(run, severity, self.CHOOSING, "rank 1 asked for device 1")

    def test_passes_ranks_that_take_their_local_rank_first(self):
        run = self.choose(run_on("cuda", "rehearse", ranks=2))
        for rank in range(2):
            calls = ("barrier", "all_reduce")
            run.add(
                *(collective(c, device=f"cuda:{rank}", has_chosen=True) for c in calls), rank=rank
            )
        run.add_side_run("nodes", *[[DeviceChosen(0, True, 0, self.CHOOSING)]] * 2)
        assert [row["agree"] for row in self.assert_passes(run.trains()).collectives] == [True] * 2


class TestDeviceMismatch(CheckExamples):
    check = "device-mismatch"
    MESSAGE = "Expected all tensors to be on the same device, but found cuda:0 and cpu"

    def test_finds_the_error_of_a_real_device(self):
        run = Run("rehearse").trains().add(crash("RuntimeError", self.MESSAGE))
        self.assert_found(run, "error", MODEL, "two devices", "register_buffer")

    def test_passes_a_job_that_prints_it_and_goes_on(self):
        run = Run("rehearse").trains()
        run.end.output = self.MESSAGE
        self.assert_passes(run)
