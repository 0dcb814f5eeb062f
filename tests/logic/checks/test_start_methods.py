"""Faults that show when workers or ranks are spawned."""

import pytest

from ddpdoctor.evidence import Culprit, Global, GlobalsRead, Seen

from .building import Run, digest, everywhere, spawned, with_workers
from .expecting import CheckExamples, outcomes_of
from .records import DATASET_INIT, DECODING, GETITEM, crash, failure, library, line


def culprit(kind="ctypes-library", path="dataset.lib", type_name="ctypes.CDLL", **fields):
    fields = {"place": DATASET_INIT, "owner": "Photos", "attribute": "lib", **fields}
    return Culprit(path, type_name, kind, f"cannot pickle '{type_name}' object", **fields)


def run_holding(*culprits, **facts):
    run = Run()
    error = failure("TypeError", culprits[0].error, at=None)
    run.loader(**facts).fails(error, spawned, stage="start", culprits=list(culprits))
    return run


class TestUnpicklableObject(CheckExamples):
    check = "unpicklable-object"

    def test_finds_a_warning_where_the_job_forks(self):
        run = run_holding(culprit(expression="ctypes.CDLL(path)"))
        self.assert_found(
            run,
            "warning",
            DATASET_INIT,
            "dataset.lib (ctypes.CDLL) cannot be sent to a spawned worker",
            "default on macOS",
            "handle = ctypes.CDLL(path)",
        )
        assert run.diagnose().verdict == "pass"

    def test_finds_an_error_where_a_spawned_rank_makes_the_job_spawn(self):
        run = run_holding(culprit(), method="spawn", method_source="parent")
        self.assert_found(run, "error", DATASET_INIT, "that is why it works without DDP")

    def test_finds_the_items_of_one_container_once(self):
        paths = ["dataset.parts[0].lib", "dataset.parts[1].lib"]
        run = run_holding(*(culprit(path=path, others=30) for path in paths))
        self.assert_found(run, "warning", DATASET_INIT, f"also at: {paths[1]}", "30 more")

    @pytest.mark.parametrize(
        ("kind", "fields", "advice"),
        [
            ("lambda", {"expression": "lambda x: x * k", "setup": ["k"]}, "def transform(k, x):"),
            ("local-function", {"type_name": "function scale"}, "Define it at the top level"),
            ("local-class", {"type_name": "class Inner"}, "Move Inner to the top level"),
            ("under-guard", {"type_name": "class Inner"}, "inside the __main__ block"),
            ("dict-view", {"expression": "rows.keys()"}, "self.lib = list(rows.keys())"),
            ("generator", {"expression": "(r for r in rows)"}, "self.lib = list(r for r in rows)"),
            ("module", {}, "Do not store the module"),
            ("graph-tensor", {"expression": "net(x)"}, "self.lib = (net(x)).detach()"),
            ("torch-generator", {}, "Store a seed"),
            ("process-lock", {"type_name": "synchronize.Lock"}, "get_context('spawn').Lock()"),
            ("file", {"expression": "sys.stdout"}, "Do not store the stream"),
            ("lmdb", {"expression": "lmdb.open(path)"}, "def __getstate__(self):"),
        ],
    )
    def test_finds_the_fix_for_each_kind(self, kind, fields, advice):
        self.assert_found(run_holding(culprit(kind, **fields)), "warning", DATASET_INIT, advice)

    def test_finds_an_argument_of_a_spawned_process_in_place_of_the_crash(self):
        lock = culprit("lock", "args[0].guard", "_thread.lock")
        sent = crash("TypeError", lock.error, source="mp.spawn(train, args)", culprits=[lock])
        self.assert_found(
            Run().add(sent), "error", DATASET_INIT, "to a spawned process", "sent by: mp.spawn"
        )

    def test_passes_a_job_that_spawns_a_plain_dataset(self):
        run = Run()
        run.loader(method="spawn", method_source="multiprocessing_context")
        self.assert_passes(run)


class TestUnpicklableSample(CheckExamples):
    check = "unpicklable-sample"

    def run_returning(self, returned, **facts):
        run = Run()
        error = failure("TypeError", returned.error, at=None)
        run.loader(**facts).fails(error, with_workers, stage="send", culprits=[returned])
        return run

    def test_finds_a_lock_in_a_batch(self):
        run = self.run_returning(Culprit("batch[0]['guard']", "_thread.lock", "lock", "no"))
        self.assert_found(
            run,
            "error",
            GETITEM,
            "batch[0]['guard'] (_thread.lock)",
            "waits for ever",
            "plain data",
        )

    def test_finds_a_warning_where_the_job_has_no_workers(self):
        returned = Culprit("batch[1]", "dict_keys", "dict-view", "cannot pickle")
        self.assert_found(self.run_returning(returned, workers=0), "warning", GETITEM, "list(...)")

    def test_finds_a_batch_that_cannot_be_rebuilt(self):
        run = Run()
        queue = library("multiprocessing/queues.py", "get")
        error = failure("TypeError", "__init__() missing 1 argument", at=None, inside=queue)
        run.loader().fails(error, with_workers, stage="receive")
        self.assert_found(run, "error", GETITEM, "the batch cannot be sent back")

    def test_a_lost_connection_is_not_blamed_on_the_sample(self):
        run = Run()
        queue = library("multiprocessing/queues.py", "get")
        error = failure("ConnectionResetError", "reset", at=None, inside=queue)
        run.loader().fails(error, with_workers, stage="receive")
        assert [finding.check for finding in run.diagnose().findings] == ["worker-error"]

    def test_passes_batches_without_any_tensor(self):
        run = Run()
        run.loader(collate="list", default_collate=False).batches_have(tensors=0, tensor_bytes=0)
        self.assert_passes(run)


class TestMissingMainGuard(CheckExamples):
    check = "missing-main-guard"
    TOP_LEVEL = line(50, "<module>")

    @pytest.mark.parametrize(("method", "severity"), [("fork", "warning"), ("spawn", "error")])
    def test_finds_a_top_level_that_iterates_the_loader(self, method, severity):
        run = Run()
        run.lines[f"{self.TOP_LEVEL.file}:50"] = "for batch in loader:"
        error = failure("Reimported", "iterates the loader", at=self.TOP_LEVEL)
        run.loader(method=method).fails(error, spawned, stage="import")
        self.assert_found(
            run,
            severity,
            self.TOP_LEVEL,
            "imports train.py, whose top level iterates the loader again",
            'if __name__ == "__main__":\n    for batch in loader:',
        )

    def test_finds_a_top_level_that_fails_the_second_time(self):
        run = Run()
        error = failure("FileExistsError", "'runs/1'", at=self.TOP_LEVEL)
        run.loader().fails(error, spawned, stage="import")
        self.assert_found(run, "warning", self.TOP_LEVEL, "fails the second time", "'runs/1'")

    def test_finds_unguarded_processes_in_place_of_the_crash(self):
        message = "before the current process has finished its bootstrapping phase."
        run = Run()
        run.add(
            crash("RuntimeError", message, at=self.TOP_LEVEL, kind="reimport", main=False), pid=7
        )
        run.add(crash("ProcessExitedException", "process 0 terminated", at=self.TOP_LEVEL))
        self.assert_found(
            run, "error", self.TOP_LEVEL, "a spawned process", "starts processes again"
        )

    def test_passes_a_top_level_that_only_builds_the_loader(self):
        run = Run()
        run.loader(method="spawn", place=self.TOP_LEVEL)
        self.assert_passes(run)


def reads_scale(loader, value_of, **fields):
    def reading(trial):
        value = value_of(trial)
        scale = Global("__main__", "SCALE", digest(value), str(value), DECODING, **fields)
        return GlobalsRead(trial.id, 0 if trial.workers else -1, [scale])

    return loader.records_in(everywhere, reading)


def lost_in_spawn(trial):
    return 1 if spawned(trial) else 255


def scaled_sample(at, index):
    return Seen(index, [digest(index, lost_in_spawn(at.trial))], None, [])


class TestLostGlobalState(CheckExamples):
    check = "lost-global-state"

    @pytest.mark.parametrize(("method", "severity"), [("fork", "warning"), ("spawn", "error")])
    def test_finds_samples_that_differ_without_an_error(self, method, severity):
        run = Run()
        reads_scale(run.loader(method=method), lost_in_spawn).samples_look(scaled_sample)
        self.assert_found(run, severity, DECODING, "SCALE is 255 here, but 1 in the worker")
        outcomes = outcomes_of(run.diagnose())
        assert (outcomes["fork", 2], outcomes["spawn", 2]) == ("ok", "wrong-data")

    def test_finds_the_cause_of_an_error_in_spawned_workers(self):
        run = Run()
        reads_scale(run.loader(), lost_in_spawn).fails(failure(), spawned)
        self.assert_found(run, "warning", DECODING, "effect: KeyError: 'label'")

    def test_finds_a_value_that_only_the_launcher_has(self):
        run = Run(ranks=2)
        reads_scale(run.loader(), lambda trial: 1, in_launcher="255").fails(failure())
        self.assert_found(run, "error", DECODING, "255 in the launcher, but 1 in the rank")

    def test_passes_a_lost_value_that_does_not_change_the_samples(self):
        run = Run()
        reads_scale(run.loader(), lost_in_spawn)
        self.assert_passes(run)

    @pytest.mark.parametrize("role", ["written", "generator"])
    def test_passes_a_cache_or_a_generator(self, role):
        run = Run()
        reads_scale(run.loader(), lost_in_spawn, **{role: True}).samples_look(scaled_sample)
        self.assert_passes(run)

    def test_passes_a_value_that_is_new_in_every_process(self):
        run = Run()
        reads_scale(run.loader(), lambda trial: trial.id).samples_look(scaled_sample)
        self.assert_passes(run)
