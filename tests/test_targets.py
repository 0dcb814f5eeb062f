"""The ways to name a job, and the forms in which people save scripts."""

import sys

import pytest

from .support import FORK_ONLY, HEADER

RANKED = """
    import torch.distributed as dist
    assert sys.argv[-2:] == ["--lr", "3"]
    assert "SLURM_PROCID" not in os.environ
    dist.init_process_group("gloo")
    data = Numbers(64)
    loader = DataLoader(data, 4, sampler=DistributedSampler(data))
    for batch in loader:
        torch.nn.Linear(2, 1)(batch).sum().backward()
"""


def test_a_module_with_arguments(job):
    job.write("project/__init__.py", "")
    job.write("project/data.py", "", HEADER)
    job.write(
        "project/train.py",
        """
        import sys
        from .data import DataLoader, Numbers

        def build():
            return {part: DataLoader(Numbers(), int(sys.argv[2])) for part in ("train", "val")}

        if __name__ == "__main__":
            loaders = build()
        """,
    )
    result = job.run("check", *FORK_ONLY, "-m", "project.train", "--", "--batch", "2")
    result.assert_passes()
    found = [(loader["name"], loader["batch_size"]) for loader in result.report["loaders"]]
    assert found == [("loaders['train']", 2), ("loaders['val']", 2)]


@pytest.mark.skipif(sys.version_info < (3, 11), reason="code objects have no columns")
def test_a_loader_is_not_named_after_its_neighbours(job):
    result = job.script("""
        def evaluate(held_out):
            return len(list(held_out))

        def prepare(loader):
            return loader

        def validate():
            return evaluate(DataLoader(Numbers(), 7))

        score = validate()
        first = DataLoader(Numbers(), 1); second = DataLoader(Numbers(), 2); size = 3
        loss = evaluate(DataLoader(Numbers(), 3))
        train_dl = prepare(DataLoader(Numbers(), 4))
        parts = dict(test=DataLoader(Numbers(), 5))
        steps = len(DataLoader(Numbers(), 6))
    """).check(*FORK_ONLY, "--workers", "0")
    assert {loader["batch_size"]: loader["name"] for loader in result.report["loaders"]} == {
        1: "first",
        2: "second",
        3: "held_out",
        4: "train_dl",
        5: "parts['test']",
        6: "DataLoader(Numbers)",
        7: "held_out",
    }


def test_a_factory_with_a_collate_function(job):
    job.script("""
        def make():
            return Numbers()

        def merge(rows):
            raise ValueError(f"{len(rows)} rows")
    """)
    options = ("--collate", "train.py:merge", "--batch-size", "3")
    result = job.run("check", *FORK_ONLY, *options, "train.py:make")
    assert result.finding("collate-error")["evidence"]["message"] == "3 rows"


def test_a_torchrun_line_runs_two_local_ranks(job):
    job.script(RANKED)
    job.environment["SLURM_PROCID"] = "5"
    line = "torchrun --nnodes 4 --nproc-per-node 8 --rdzv-endpoint 127.0.0.1:1 train.py --lr 3"
    result = job.run("check", *FORK_ONLY, "--", *line.split())
    result.assert_passes()
    assert result.report["run"]["ranks"] == "2 of 32 were run"


def test_a_shell_script_that_ends_in_a_launcher(job):
    job.script(RANKED)
    job.write(
        "run.sh",
        """
        export PYTHONPATH=.
        mkdir -p logs && rm -f train.py.bak
        torchrun --nproc_per_node=2 train.py --lr 3 | tee logs/out.txt
        """,
    )
    result = job.run("check", *FORK_ONLY, "run.sh")
    result.assert_passes()
    assert result.report["loaders"][0]["ranks"] == 2


def test_a_script_that_needs_a_launcher_gets_one(job):
    result = job.script(RANKED).run("check", *FORK_ONLY, "train.py", "--", "--lr", "3")
    result.assert_passes()
    assert result.report["loaders"][0]["ranks"] == 2


def test_the_old_launchers_argument_is_a_finding_not_wrong_use(job):
    job.write(
        "train.py",
        """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--local_rank", type=int)
        parser.parse_args()
        """,
    )
    line = "python -m torch.distributed.launch --nproc_per_node 2 train.py"
    result = job.run("check", "--", *line.split())
    assert (result.status, result.alarms()) == (1, ["launch-config"])


def test_a_script_with_a_bom_and_crlf_that_moves_and_replaces_print(job):
    body = HEADER + (
        "import builtins\n"
        "builtins.print = None\n"
        "if __name__ == '__main__':\n"
        "    os.chdir('/')\n"
        "    données = DataLoader(Numbers(), 4, collate_fn=lambda rows: rows)\n"
    )
    job.write("mes données/été.py", body.replace("\n", "\r\n").encode("utf-8-sig"))
    options = ("--start-methods", "spawn", "--workers", "0,1")
    finding = job.run("check", *options, "mes données/été.py").finding("unpicklable-object")
    assert finding["location"]["file"] == "mes données/été.py"
    assert finding["source"].startswith("données = DataLoader")


def test_a_coding_line_is_honoured(job):
    job.write("train.py", "# coding: gbk\nraise ValueError('数据')\n".encode("gbk"))
    finding = job.check().finding("script-crash")
    assert (finding["source"], finding["evidence"]["message"]) == (
        "raise ValueError('数据')",
        "数据",
    )


def test_the_users_own_sitecustomize_still_runs(job):
    job.write("site/sitecustomize.py", "import builtins; builtins.GREETING = 'hello'")
    job.write("train.py", "raise ValueError(GREETING)")
    job.environment["PYTHONPATH"] = str(job.folder / "site")
    assert "ValueError: hello" in job.check().finding("script-crash")["title"]


@pytest.mark.parametrize(
    ("line", "ranks", "argument"),
    [
        ("accelerate launch --multi_gpu --num_processes 16 --num_machines 2", "2 of 16", ""),
        ("accelerate launch --config_file settings.yaml", "2 of 4", ""),
        ("deepspeed --num_nodes=3 --include localhost:0,1 --master_port 1", "2 of 6", "--local_rank="),
        ("python -m paddle.distributed.launch --gpus 0,1,2", "2 of 3", ""),
        ("srun --nodes 2 -l torchrun --nnodes 1:2 --nproc 4", "2 of 8", ""),
    ],
)  # fmt: skip
def test_other_launchers(job, line, ranks, argument):
    job.write("settings.yaml", "distributed_type: MULTI_GPU\r\nnum_processes: 4\r\n")
    expected = f"[{argument!r} + os.environ['LOCAL_RANK']] * {bool(argument)} + ['-x']"
    job.write("train.py", f"import os, sys\nassert sys.argv[1:] == {expected}")
    result = job.run("check", "--", *line.split(), "train.py", "-x")
    result.assert_ran_to_its_end()
    assert result.report["run"]["ranks"] == f"{ranks} were run"


def test_under_srun_one_doctor_runs_on_each_node(job):
    job.write("train.py", "1 / 0")
    job.environment["SLURM_LOCALID"] = "1"
    result = job.check()
    assert (result.status, result.report) == (0, None)


def test_stop_at_built_does_not_load_the_model(job):
    result = job.script("""
        loader = DataLoader(Numbers(), 4)
        torch.nn.Linear(2, 2)
        raise MemoryError
    """).check(*FORK_ONLY, "--stop-at", "built")
    result.assert_passes()
    result.assert_healthy("loader")


def test_a_loader_of_another_make_is_listed_as_not_examined(job):
    result = job.script("""
        from torch.utils.data.dataloader import _SingleProcessDataLoaderIter

        class Homemade:
            def __getattr__(self, name):
                return getattr(loader, name)

        loader = DataLoader(Numbers(), 4)
        list(_SingleProcessDataLoaderIter(Homemade()))
    """).check(*FORK_ONLY)
    assert "(Homemade)" in result.not_examined


@pytest.mark.parametrize(
    "line",
    ["torchrun --nproc-per-node 1 -m zoo.main -m other", "bash job.sh"],
    ids=["line", "script"],
)
def test_an_installed_module_that_is_launched_is_the_users_code(job, line):
    job.write("site-packages/zoo/main.py", HEADER + "loader = DataLoader(Numbers(), 4)\n")
    job.write("job.sh", "torchrun --nproc-per-node 1 \\\n  -m zoo.main  # not -m other\n")
    job.environment["PYTHONPATH"] = str(job.folder / "site-packages")
    job.run("check", *FORK_ONLY, "--", *line.split()).assert_healthy("loader")
