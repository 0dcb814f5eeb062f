"""The ways to name a job, and the forms in which people save scripts."""

import pytest

from ..support import FORK_ONLY, HEADER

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
    job.environment["SLURM_LOCALID"] = "0"
    assert job.check().alarms() == ["script-crash"]
