"""The programs that the guard stands in front of. The runner puts a shim for each on PATH."""

from __future__ import annotations

from ..evidence.job import RefusalKind

_KINDS: dict[RefusalKind, str] = {
    "scheduler": "sbatch srun salloc scancel scontrol qsub qdel bsub bkill condor_submit kubectl "
    "docker ray sky crontab at",
    "installer": "pip pip3 pipx uv conda mamba micromamba apt apt-get dpkg yum dnf brew poetry",
    "upload": "aws gsutil gcloud az azcopy s3cmd s5cmd rclone ossutil hdfs hadoop scp sftp rsync "
    "ssh curl wget hf huggingface-cli dvc mail sendmail",
    "tracker": "wandb mlflow tensorboard clearml-task neptune comet",
    "git write": "git",
    "system command": "pkill killall shutdown poweroff reboot sudo",
}
REFUSABLE = {name: kind for kind, names in _KINDS.items() for name in names.split()}
FILE_COMMANDS = ("mkdir", "rm", "rmdir", "cp", "mv", "touch", "ln", "chmod", "tee")
GUARDED = (*REFUSABLE, *FILE_COMMANDS)
