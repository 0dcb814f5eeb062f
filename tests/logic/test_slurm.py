"""From a batch script's head to the variables that it finds."""

import pytest

from ddpdoctor.errors import WrongUse
from ddpdoctor.runner import batch, target


def variables(*options):
    text = "#!/bin/bash\n\n" + "".join(f"#SBATCH {option}\n" for option in options)
    return batch.variables(batch.directives("job", text + "echo\n#SBATCH --nodes=99\n"))


@pytest.mark.parametrize(
    ("options", "nodes", "tasks", "gpus"),
    [
        (["--job-name 'two words'"], "1", "1", None),
        (["--nodes=4", "--ntasks-per-node=1", "--gpus-per-node=a100:8"], "4", "4", "8"),
        (["-N2 -n 16  # all of them", "--gres=gpu:8,nvme:1"], "2", "16", "8"),
        (["--ntasks=8", "--gres gpu:4"], "2", "8", "4"),
        (["--nodes=2-3", "--gpus=6", "--gpus-per-task=1"], "3", "6", "2"),
        (["--node 2", "--tasks-per-node 2", "--exclusive"], "2", "4", None),
    ],
)
def test_the_shape_of_a_job(options, nodes, tasks, gpus):
    found = variables(*options)
    assert (found["SLURM_NNODES"], found["SLURM_NTASKS"]) == (nodes, tasks)
    assert found.get("SLURM_GPUS_ON_NODE") == gpus
    assert len(found["SLURM_JOB_NODELIST"].split(",")) == int(nodes)


def test_an_array_runs_as_its_first_task():
    found = variables("--array=4-10:2,20%2", "--mem=2G", "--export=ALL,SEED=3")
    assert (found["SLURM_ARRAY_TASK_ID"], found["SLURM_ARRAY_TASK_COUNT"]) == ("4", "5")
    assert (found["SLURM_MEM_PER_NODE"], found["SEED"]) == ("2048", "3")


def test_a_directive_that_cannot_be_read_is_named():
    with pytest.raises(WrongUse, match="--job-name"):
        variables("--job-name 'open")


def test_sbatchs_options_go_before_the_scripts(tmp_path):
    script = tmp_path / "job"
    script.write_bytes(b"\xef\xbb\xbf#!/bin/bash\r\n#SBATCH --nodes=2\r\n#SBATCH -c 4\r\n")
    found = target.parse(["sbatch", "-N", "8", str(script), "x"], "python", None, None, None, False)
    assert found.batch == {"nodes": "8", "cpus-per-task": "4"}
    assert found.arguments == ["bash", str(script), "x"]
