"""The `ddpdoctor` program."""

import contextlib
import gc
import sys

_RUNNING_A_JOB = {"check", "scan-dataset", "rehearse", "all", "fix"}


def main() -> None:
    gc.set_threshold(100_000)  # loading the commands makes many objects, and no garbage
    with contextlib.ExitStack() as stack:
        stack.callback(gc.freeze)  # or Python would look through them all as it exits
        if _RUNNING_A_JOB.intersection(sys.argv[1:2]):
            from ddpdoctor.runner import head_start

            stack.enter_context(head_start.given())
        from ddpdoctor.cli import app

        app.main()


if __name__ == "__main__":
    main()
