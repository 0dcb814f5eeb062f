"""Rarer ways to name a job, and the names that its loaders get."""

import sys

import pytest

from ..processes.test_targets import RANKED
from ..support import FORK_ONLY, HEADER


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


def test_a_script_that_needs_a_launcher_gets_one(job):
    result = job.script(RANKED).run("check", *FORK_ONLY, "train.py", "--", "--lr", "3")
    result.assert_passes()
    assert result.report["loaders"][0]["ranks"] == 2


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
