import pytest


@pytest.fixture
def lines(probe):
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
        ("torchrun --standalone --nproc 4 --master-port 1234", 4, 1, None, ""),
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


def test_a_module_in_place_of_a_script(lines):
    line = parse(lines, "torchrun -m package.train")
    assert (line.script, line.is_module) == ("package.train", True)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [("torchrun --nnodes", "needs a value"), ("torchrun --standalone", "no script")],
)
def test_a_bad_line(lines, text, complaint):
    with pytest.raises(lines.BadLine, match=complaint):
        parse(lines, text)


def test_other_programs_are_no_launchers(lines):
    assert not lines.is_launcher("accelerate", ["config"])
    assert not lines.is_launcher("train.py", ["launch"])


def test_accelerates_options_override_its_saved_configuration(lines, tmp_path):
    saved = tmp_path / "saved.yaml"
    saved.write_bytes(
        "\ufeffnum_processes: 4\r\nmixed_precision: 'bf16'\r\ndistributed_type: FSDP\r\n".encode()
    )
    line = parse(lines, f"accelerate launch --config_file {saved} --num_processes 6 train.py")
    assert (line.per_node, line.variables) == (6, {"ACCELERATE_MIXED_PRECISION": "bf16"})
    assert "fsdp" in line.left_out
