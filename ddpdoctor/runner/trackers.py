"""The variables that turn experiment trackers off, or keep them in the scratch folder."""

from __future__ import annotations


def variables(scratch: str) -> dict[str, str]:
    """`scratch` is a folder that the job may write, and that is discarded."""
    return {
        "WANDB_MODE": "disabled",
        "WANDB_ERROR_REPORTING": "false",
        "SWANLAB_MODE": "disabled",
        "COMET_MODE": "offline",
        "COMET_START_ONLINE": "0",
        "NEPTUNE_MODE": "debug",
        "CLEARML_OFFLINE_MODE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "MLFLOW_TRACKING_URI": f"file:{scratch}/mlruns",
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        # By default it is inside Hugging Face's download cache, where new files are kept.
        "TRACKIO_DIR": f"{scratch}/trackio",
    }
