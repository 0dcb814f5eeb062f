"""The jobs in `healthy`, and how they are started."""

import re
from pathlib import Path

HEALTHY = Path(__file__).with_name("healthy")


def run_from_its_launch_line(job, text, command, options):
    job.write("train.py", text)
    launch = "".join(re.findall(r"^Launch: (.*)", text, re.M)).split()
    return job.run(command, *options, "--", *launch, "train.py")
