"""Real trackers, each told in every usual way to log to a server of ours on loopback."""

import pytest

from ..servers import refused_in, serving, without_proxies
from ..support import FORK_ONLY

LAUNCH = """
export WANDB_MODE=online MLFLOW_TRACKING_URI=$SERVER MLFLOW_REGISTRY_URI=$SERVER
export TRACKIO_SERVER_URL=$SERVER TRACKIO_WRITE_TOKEN=mock
python train.py
"""


def run_with_a_server(job, command, *options):
    job.write("run.sh", LAUNCH)
    cache = job.root / "huggingface"
    cache.mkdir()
    without_proxies(job)
    with serving() as server:
        job.environment.update(
            dict.fromkeys(("SERVER", "WANDB_BASE_URL", "HF_ENDPOINT"), server.url)
        )
        job.environment.update(HF_HOME=str(cache), HF_TOKEN="hf_mock", WANDB_API_KEY="0" * 40)
        result = job.run(command, "--offline", *options, "--", "bash", "run.sh")
    assert server.heard.decode() == ""
    assert [path for path in cache.rglob("*") if "trackio" in str(path.relative_to(cache))] == []
    return result


def test_a_rehearsal_passes_and_sends_nothing(job):
    job.script("""
        import mlflow, trackio, wandb
        server = os.environ["SERVER"]
        wandb.login()
        wandb.setup()
        run = wandb.init(project="p", config={"rate": 0.1})
        mlflow.set_experiment("from the variable")
        client = mlflow.MlflowClient(tracking_uri=server, registry_uri=server)
        own = client.create_run(client.create_experiment("from a client")).info.run_id
        client.create_registered_model("model")
        mlflow.set_tracking_uri(server)
        trackio.init("from the variable")
        trackio.init("p", "run", space_id="me/space", resume="must")
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), wandb.config.rate)
        wandb.watch(model)
        with mlflow.start_run():
            for batch in DataLoader(Numbers(), 4):
                loss = model(batch).mean()
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                for log in (wandb.log, mlflow.log_metrics, trackio.log):
                    log({"loss": loss.item()})
                client.log_metric(own, "loss", loss.item())
            with open("notes.txt", "w") as file:
                file.write("done")
            mlflow.log_artifact("notes.txt")
        artifact = wandb.Artifact("notes", "text")
        artifact.add_file("notes.txt")
        run.log_artifact(artifact).wait()
        assert client.get_metric_history(own, "loss")
        wandb.finish()
        trackio.finish()
    """)
    result = run_with_a_server(job, "rehearse", *FORK_ONLY, "--workers", "0")
    result.assert_passes()
    fates = {"wandb (turned off)", "mlflow (logs to scratch)", "trackio (logs to scratch)"}
    assert refused_in(result) == fates


@pytest.mark.parametrize(
    ("script", "why"),
    [
        ("import mlflow\nmlflow.start_run('a' * 32)", "the guard gave MLflow an empty store"),
        (
            "import wandb\nwandb.sweep({'method': 'grid'})",
            "refused a connection to wandb's service",
        ),
    ],
    ids=["mlflow", "wandb"],
)
def test_what_needs_the_real_server_is_not_the_jobs_fault(job, script, why):
    job.write("train.py", script)
    result = run_with_a_server(job, "check")
    assert (result.status, result.report["findings"]) == (3, [])
    assert why in result.not_examined
