"""What public training code does, and small scripts seldom do."""

from ddpdoctor.runner import machine

from ..support import FORK_ONLY, indexes_of


def test_a_cache_that_the_dataset_shares_with_the_device_is_no_use_of_the_device(job):
    result = job.script("""
        WINDOWS = {}

        def windowed(rows):
            return rows * WINDOWS.setdefault(str(rows.device), torch.ones(2).to(rows.device))

        class Sounds(Numbers):
            def __getitem__(self, i):
                return windowed(super().__getitem__(i))

        windowed(torch.ones(2).cuda())
        loader = DataLoader(Sounds(), 4, num_workers=1)
    """).check(*FORK_ONLY)
    result.assert_passes()
    result.assert_healthy("loader")


def test_a_loader_is_tried_on_the_stand_in_where_the_script_was_stopped_inside_a_kernel(job):
    result = job.script("""
        import threading

        class Slow(torch.nn.Linear):
            def forward(self, rows):
                with torch._C.DisableTorchFunction():
                    while True:
                        threading.Event().wait(0.01)

        train = DataLoader(Numbers(), 4, num_workers=1)
        val = DataLoader(Numbers(8), 4, num_workers=1, pin_memory=True)
        model = Slow(2, 1).cuda()
        for batch in train:
            model(batch.cuda())
    """).check(*FORK_ONLY)
    result.assert_passes()
    result.assert_healthy("val")


def test_a_set_up_that_fails_only_with_several_devices_is_a_warning(job):
    result = job.script("""
        layers = [torch.nn.Linear(2, 1).to(n) for n in range(torch.cuda.device_count())]
        (model,) = layers
        loader = DataLoader(Numbers(), 4)
    """).check(*FORK_ONLY)
    assert result.status == 0 and result.finding("script-crash")["severity"] == "warning"
    result.assert_healthy("loader")


def test_a_rehearsal_trains_with_no_more_workers_than_the_machine_holds(job):
    cpus = machine.usable_cpus()[0]
    result = job.script(f"""
        class Counts(Numbers):
            def __getitem__(self, i):
                info = get_worker_info()
                return torch.full((2,), float(info.num_workers if info else 0))

        loader = DataLoader(Counts(), 4, num_workers={4 * cpus + 1})
        model = torch.nn.Linear(2, 1)
        for batch in loader:
            assert (batch.max(), loader.num_workers) == ({max(2, cpus)}, {4 * cpus + 1})
            model(batch).sum().backward()
    """).rehearse()
    result.assert_passes()
    assert f"with all its {4 * cpus + 1} workers" in result.not_examined


def test_limits_are_learnt_from_a_compiled_model_in_a_wrapper_for_ranks(job):
    result = job.script("""
        torch.distributed.init_process_group("gloo")
        model = torch.compile(torch.nn.Embedding(8, 2), backend="eager")
        model = torch.nn.parallel.DistributedDataParallel(model)
        for batch in DataLoader(range(9), 2):
            model(batch).sum().backward()
    """).scan("--nproc", "2")
    assert indexes_of(result.finding("sample-invalid")) == [8]


def test_a_dataset_that_holds_its_ranks_share_is_scanned_as_far_as_its_sampler_goes(job):
    result = job.script("""
        class Share(Numbers):
            def __init__(self, rank):
                super().__init__(16)
                self.own = list(range(rank, 16, 2))
            def __getitem__(self, i):
                return super().__getitem__(self.own[i])

        torch.distributed.init_process_group("gloo")
        loader = DataLoader(Share(torch.distributed.get_rank()), 4, sampler=list(range(8)))
    """).scan("--nproc", "2")
    result.assert_passes()
    assert result.report["loaders"][0]["scan"]["scanned"] == 16
