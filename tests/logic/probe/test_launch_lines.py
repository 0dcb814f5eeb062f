import os

import pytest

from ddpdoctor.protocol.plan import Plan


@pytest.fixture
def lines(probe, monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("SLURM_", "PET_", "CUDA_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return probe.with_integrations()["launch.lines"]


def parse(lines, text):
    name, *words = text.split()
    assert lines.is_launcher(name, words)
    return lines.parse(name, words)


@pytest.mark.parametrize(
    ("launcher", "per_node", "nodes", "port", "rank_argument"),
    [
        ("torchrun", 1, 1, None, ""),
        ("torchrun --nproc-per-node 8 --nnodes=2:4 --master_port 1234", 8, 4, 1234, ""),
        ("torchrun --standalone --nproc-per-node 4 --master-port 1234", 4, 1, None, ""),
        ("torchrun --nproc_per_node gpu", None, 1, None, ""),
        ("torch.distributed.launch --nproc_per_node=2", 2, 1, None, "--local-rank={}"),
        ("torch.distributed.launch --use_env --nproc_per_node=2", 2, 1, None, ""),
        ("accelerate launch --multi_gpu --num_processes 16 --num_machines 2", 8, 2, None, ""),
        ("accelerate-launch --main_process_port 99 --cpu", None, 1, 99, ""),
        ("deepspeed --num_gpus 4 --num_nodes 3 --force_multi", 4, 3, None, "--local_rank={}"),
        ("deepspeed --include localhost:0,1,2 --no_local_rank", 3, 1, None, ""),
        ("paddle.distributed.launch --gpus 0,1 --ips a,b,c", 2, 3, None, ""),
    ],
)
def test_a_line(lines, launcher, per_node, nodes, port, rank_argument):
    line = parse(lines, f"{launcher} train.py --nnodes 5 -m")
    assert (line.script, line.arguments, line.is_module) == (
        "train.py",
        ["--nnodes", "5", "-m"],
        False,
    )
    assert (line.per_node, line.nodes, line.port, line.rank_argument) == (
        per_node,
        nodes,
        port,
        rank_argument,
    )


def test_paddle_starts_a_rank_for_each_device_that_the_job_lists(lines, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,5")
    assert parse(lines, "paddle.distributed.launch train.py").per_node == 3


def test_a_module_in_place_of_a_script(lines):
    line = parse(lines, "torchrun -m package.train")
    assert (line.script, line.is_module) == ("package.train", True)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [("fleetrun --nnodes", "needs a value"), ("deepspeed --save_pid", "no script")],
)
def test_a_bad_line(lines, text, complaint):
    with pytest.raises(lines.BadLine, match=complaint):
        parse(lines, text)


def test_other_programs_are_no_launchers(lines):
    assert not lines.is_launcher("accelerate", ["config"])
    assert not lines.is_launcher("train.py", ["launch"])


def test_accelerates_options_override_its_default_configuration(lines, tmp_path):
    (tmp_path / "accelerate").mkdir()
    saved = "\ufeffnum_processes: 16\r\nnum_machines: '2'\r\n"
    (tmp_path / "accelerate/default_config.yaml").write_bytes(saved.encode())
    assert parse(lines, "accelerate launch train.py").per_node == 8
    assert parse(lines, "accelerate launch --num_processes 6 train.py").per_node == 3


@pytest.mark.parametrize(
    ("options", "nodes", "size"),
    [
        ("", 3, 20),
        ("--include a@c:0,1", 2, 10),
        ("--exclude b@a:0,1", 2, 10),
        ("--num_nodes 2", 2, 16),
        ("--num_gpus 2", 3, 6),
    ],
)
def test_deepspeeds_hosts(lines, tmp_path, options, nodes, size):
    (tmp_path / "hosts").write_bytes(
        b"\xef\xbb\xbfa slots=8\r\n# old\r\nb slots=8\r\n\r\nc slots=4"
    )
    line = parse(lines, f"deepspeed -H hosts {options} train.py")
    assert (line.nodes, line.total) == (nodes, size)


def test_one_rank_for_each_device_is_as_many_as_slurm_gives(lines, monkeypatch):
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "4")
    assert parse(lines, "torchrun --nproc-per-node gpu train.py").per_node == 4


@pytest.mark.parametrize(
    ("text", "nodes", "size", "command"),
    [
        ("srun -N 2 -n4 --gres=gpu:8 --job-name test -l ./train.py -u", 2, 4, "./train.py -u"),
        ("srun --exclusive env SEED=1 python a.py", 1, 1, "env SEED=1 python a.py"),
        ("srun --unheard-of python a.py", 1, 1, "python a.py"),
        ("srun -n 16 singularity exec --nv image.sif python a.py", 2, 16, "python a.py"),
        ("mpirun -np 16 -H a:8,b:8 -x A=1 --mca pml ob1 -bind-to none python a.py", 2, 16, "python a.py"),
        ("mpirun --allow-run-as-root --map-by ppr:4:node --host a,b,c python a.py", 3, 12, "python a.py"),
        ("mpiexec -n 8 -ppn 2 -genv A 1 python a.py", 4, 8, "python a.py"),
    ],
)  # fmt: skip
def test_launchers_of_tasks(lines, text, nodes, size, command):
    line = parse(lines, f"ddpdoctor_tasks {text}")
    assert (line.nodes, line.total) == (nodes, size)
    assert " ".join([line.script, *line.arguments]) == command
    assert line.variables == ({"A": "1"} if " A" in text else {})


@pytest.mark.parametrize(
    ("text", "settings", "expected"),
    [
        ("--nnodes 2 --nproc-per-node 8", {}, [(0, 2, 0, 0, 2), (1, 2, 1, 0, 2)]),
        ("--nnodes 2 --nproc-per-node 8", {"at_real_size": True}, [(0, 16, 0, 0, 8), (15, 16, 7, 1, 8)]),
        ("--nproc-per-node 8", {"at_real_size": True, "second_rank": 1}, [(0, 8, 0, 0, 8), (1, 8, 1, 0, 8)]),
        ("--nnodes 4", {}, [(0, 2, 0, 0, 1), (1, 2, 0, 1, 1)]),
        ("--nproc-per-node gpu", {"at_real_size": True, "world_size": 12}, [(0, 12, 0, 0, 8), (11, 12, 3, 1, 8)]),
    ],
)  # fmt: skip
def test_the_ranks_that_run_and_what_they_are_told(lines, text, settings, expected):
    seats = parse(lines, f"torchrun {text} a.py").world.seats(Plan("rehearse", "", **settings))
    assert [(s.rank, s.size, s.local_rank, s.node, s.devices) for s in seats] == expected
