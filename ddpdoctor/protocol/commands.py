"""The programs that reach beyond this machine's files, by the kind of harm that they can do."""

from __future__ import annotations

from ..evidence.job import RefusalKind

_KINDS: dict[RefusalKind, str] = {
    "scheduler": "sbatch srun salloc scancel scontrol qsub qdel qalter bsub bkill bmod "
    "condor_submit condor_rm kubectl helm docker podman ray sky crontab at mpirun mpiexec",
    "installer": "pip pipx uv uvx conda mamba micromamba pixi poetry pdm pipenv apt apt-get dpkg "
    "yum dnf apk brew",
    "upload": "aws awscli gsutil gcloud az azcopy s3cmd s5cmd rclone ossutil hdfs hadoop scp sftp "
    "rsync ssh pdsh curl wget hf huggingface-cli dvc gh mail sendmail",
    "tracker": "wandb mlflow tensorboard clearml-task neptune comet trackio",
    "git write": "git",
    "system command": "pkill killall shutdown poweroff reboot systemctl sudo",
}
REFUSABLE = {name: kind for kind, names in _KINDS.items() for name in names.split()}
