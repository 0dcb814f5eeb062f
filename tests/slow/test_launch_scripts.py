"""Batch scripts, launchers of tasks, and shell scripts with several stages."""

import pytest

from ..support import FORK_ONLY, HEADER

SHOWS_ITS_PLACE = """
import os
names = os.environ["NAMES"].split()
assert [os.environ[name] for name in names][1:] == ["2"], dict(os.environ)
assert os.environ[names[0]] in ("0", "1")
"""


@pytest.mark.parametrize(
    ("line", "names", "ranks"),
    [
        ("srun python train.py", "SLURM_PROCID SLURM_NTASKS", 12),
        ("srun bash -c 'RANK=$SLURM_PROCID python train.py'", "RANK WORLD_SIZE", 12),
        ("mpirun -np 6 -x NAMES python train.py", "OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE", 6),
        ("srun --ntasks-per-node 1 bash -c 'torchrun --nnodes $SLURM_NNODES --nproc-per-node gpu train.py'", "RANK WORLD_SIZE", 12),
        ("nohup torchrun --nproc-per-node $(nvidia-smi -L | wc -l) train.py > log 2>&1 &", "RANK WORLD_SIZE", 4),
    ],
    ids=["srun", "a shell in each task", "mpirun", "a launcher in a shell", "in the background"],
)  # fmt: skip
def test_a_batch_script(job, line, names, ranks):
    job.write("train.py", SHOWS_ITS_PLACE)
    job.write(
        "job.sbatch",
        f"""
        #!/bin/bash
        #SBATCH -N 3 --tasks-per-node=4  # as the cluster's pages spell it
        #SBATCH --gres=gpu:a100:4
        set -euo pipefail
        module load cuda
        hosts=($(scontrol show hostnames "$SLURM_JOB_NODELIST"))
        test ${{#hosts[@]}} = 3
        export MASTER_ADDR=$(srun -N1 -n1 -w "${{hosts[0]}}" echo 127.0.0.1) WORLD_SIZE=$SLURM_NTASKS
        export NAMES="{names}"
        {line}
        """,
    )
    result = job.run("check", "job.sbatch")
    result.assert_ran_to_its_end()
    assert result.report["run"]["ranks"] == f"2 of {ranks} were run"


def test_torchruns_own_parser_reads_prefixes_and_variables(job):
    job.write(
        "train.py", "import os; assert os.environ['SEED'] == '1' and 'GONE' not in os.environ"
    )
    job.environment.update(PET_NNODES="3", GONE="1")
    line = "time nohup env -u GONE SEED=1 torchrun --nproc_per 4 train.py"
    result = job.run("check", "--", *line.split())
    result.assert_ran_to_its_end()
    assert result.report["run"]["ranks"] == "2 of 12 were run"


def test_a_size_that_the_line_leaves_open_is_said_to_be_unknown(job):
    job.write("train.py", "")
    result = job.run("check", "--", "torchrun", "--nproc-per-node", "gpu", "train.py")
    assert result.report["run"]["real size"].startswith("unknown")
    assert "does not say how many ranks" in result.not_examined


STAGE = """
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    torch.distributed.barrier()
data = Numbers(int(open("first").read()) if sys.argv[1] == "second" else 16)
sampler = DistributedSampler(data) if "RANK" in os.environ else None
for batch in DataLoader(data, 4, sampler=sampler, num_workers=1):
    torch.nn.Linear(2, 1)(batch).sum().backward()
if os.environ.get("RANK", "0") == "0":
    with open(sys.argv[1], "w") as file:
        file.write("24")
"""


@pytest.mark.parametrize(
    ("command", "launcher"), [("check", "python"), ("rehearse", "torchrun --nproc-per-node 2")]
)
def test_a_stage_that_needs_what_the_one_before_writes_at_its_end(job, command, launcher):
    job.write("train.py", STAGE, HEADER)
    job.write("run.sh", f"set -e\n{launcher} train.py first | cat\n{launcher} train.py second\n")
    result = job.run(command, *FORK_ONLY, "--workers", "1", "run.sh")
    result.assert_passes()
    assert [loader["length"] for loader in result.report["loaders"]] == [16, 24]
