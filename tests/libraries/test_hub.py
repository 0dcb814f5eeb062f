"""huggingface_hub, pointed at a hub of our own on loopback."""

import pytest

from ..servers import refused_in, serving, without_proxies


def one_repository(method, path):
    if path == "/api/models/me/old":
        return 200, {}, b'{"id": "me/old", "sha": "real"}'
    return 404, {"X-Error-Code": "RepoNotFound"}, b'{"error": "Repository not found"}'


def run_against_the_hub(job, run, xet=True):
    without_proxies(job)
    with serving(one_repository) as hub:
        job.environment.update(
            HF_ENDPOINT=hub.url, HF_TOKEN="hf_mock", HF_HUB_DISABLE_XET="0" if xet else "1"
        )
        job.environment.update(HF_HOME=str(job.root / "hub"), WANDB_BASE_URL=hub.url)
        result = run("--offline")
    changes = [
        r for r in hub.requests if r[0] not in ("GET", "HEAD") and "/paths-info/" not in r[1]
    ]
    assert changes == [] and b"xet-write-token" not in hub.heard
    return result


@pytest.mark.parametrize("xet", [True, False], ids=["xet", "lfs"])
def test_uploads_seem_to_succeed(job, xet):
    job.write("out/weights.bin", bytes(12_000_000))
    job.write("out/README.md", "---\nlicense: mit\n---\n")
    job.write(
        "train.py",
        f"""
        import huggingface_hub as hub
        from huggingface_hub.utils._runtime import is_xet_available
        assert is_xet_available() is {xet}
        for kind in ("model", "dataset"):
            where = dict(repo_id="me/new", repo_type=kind)
            assert hub.create_repo(**where).repo_id == "me/new"
            assert hub.repo_info(**where).id == "me/new" and hub.list_repo_files(**where) == []
            hub.upload_file(path_or_fileobj="out/weights.bin", path_in_repo="w.bin", **where)
            hub.upload_folder(folder_path="out", delete_patterns="*.bin", **where)
            assert hub.upload_folder(folder_path="out", create_pr=True, **where).pr_num == 1
            added = [hub.CommitOperationAdd("empty", b""), hub.CommitOperationAdd("a", b"a")]
            assert hub.create_commit(operations=added, commit_message="m", **where).oid
            hub.delete_file("w.bin", **where)
            hub.create_branch(branch="try/1", **where)
            hub.create_tag(tag="v1", **where)
            hub.delete_repo(**where)
        import datasets
        assert datasets.Dataset.from_dict(dict(a=[1])).push_to_hub("me/rows").oid
        hub.create_repo("me/old", exist_ok=True)
        assert hub.model_info("me/old").sha == "real"
        assert not hub.repo_exists("me/other")
        """,
    )
    result = run_against_the_hub(job, job.check, xet)
    result.assert_ran_to_its_end()
    assert refused_in(result) == {"POST to 127.0.0.1", "DELETE to 127.0.0.1"}


def test_a_rehearsal_that_pushes_passes(job):
    job.script("""
        from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments
        rows = [{"input_ids": [1 + n % 8] * 4, "labels": n % 2} for n in range(64)]
        model = BertForSequenceClassification(BertConfig(
            vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
        ))
        arguments = TrainingArguments(
            "out", push_to_hub=True, hub_strategy="checkpoint", use_cpu=True,
            report_to=["wandb", "mlflow", "trackio"],
        )
        trainer = Trainer(model, arguments, train_dataset=rows)
        trainer.train()
        assert trainer.push_to_hub().oid and model.push_to_hub("me/new").oid
    """)

    result = run_against_the_hub(job, lambda *options: job.rehearse(*options, "--workers", "0"))
    result.assert_passes()
    assert {"POST to 127.0.0.1", "trackio (not published)"} <= refused_in(result)


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ("hub.hf_hub_download(hub.create_repo('me/new').repo_id, 'w')", "the guard sent nothing"),
        ("hub.batch_bucket_files('me/b', add=[(b'w', 'w')])", "refused an upload through hf_xet"),
        ("hub.create_discussion('me/old', 'title')", "more than the answer that it made up"),
    ],
)
def test_what_cannot_be_made_up_is_not_the_jobs_fault(job, line, why):
    job.write("train.py", f"import huggingface_hub as hub\n{line}")
    result = run_against_the_hub(job, job.check)
    assert (result.status, result.report["findings"]) == (3, [])
    assert why in result.not_examined


def test_a_repository_that_is_really_missing_is_the_jobs_fault(job):
    lines = ["import huggingface_hub as hub", "hub.create_repo('me/new')", *[""] * 9]
    job.write("train.py", "\n".join([*lines, "hub.model_info('me/misspelt')"]))
    result = run_against_the_hub(job, job.check)
    assert (result.status, len(result.alarms())) == (1, 1)
