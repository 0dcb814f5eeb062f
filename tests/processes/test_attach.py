"""attach, on real jobs that hang."""

import contextlib
import socket
import subprocess
import sys

import psutil
import pytest

from ddpdoctor.runner import stacks

from ..support import HEADER, PATIENCE, Job, free_port

# Each process says so just before it blocks.
JOB = """
    import socket, threading
    import torch.distributed as dist

    def ready():
        socket.create_connection(("127.0.0.1", {port})).close()

    class Stuck(Numbers):
        def __getitem__(self, i):
            if i == 1:
                ready()
                os.read(os.pipe()[0], 1)
            return i

    def main(rank):
        dist.init_process_group("gloo", "tcp://127.0.0.1:{store}", rank=rank, world_size=3)
        if rank < 2:
            ready()
            dist.all_reduce(torch.ones(1))
        else:
            {last_rank}

    if __name__ == "__main__":
        torch.multiprocessing.start_processes(main, nprocs=3, start_method="fork")
"""


@contextlib.contextmanager
def running(job, last_rank):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(PATIENCE)
        text = JOB.format(port=listener.getsockname()[1], store=free_port(), last_rank=last_rank)
        job.write("train.py", text, HEADER)
        environment = {**job.environment, "GLOO_SOCKET_IFNAME": "lo", "TEST_JOB_MARK": ""}
        launcher = psutil.Popen([sys.executable, "train.py"], cwd=job.folder, env=environment)
        try:
            for _ in range(3):
                listener.accept()[0].close()
            try:
                stacks.dump(launcher.pid, "--nonblocking")
            except stacks.NoStack as error:
                pytest.skip(str(error))
            yield launcher
            assert all(p.status() != "stopped" for p in launcher.children(recursive=True))
        finally:
            everyone = [launcher, *launcher.children(recursive=True)]
            for process in everyone:
                process.kill()
            psutil.wait_procs(everyone, timeout=5)


def attach(job, pid):
    """The job says that it is ready a moment before it blocks, which one look may catch."""
    for _ in range(5):
        result = job.run("attach", "--seconds", "1", str(pid))
        if result.status:
            break
    return result


def test_a_rank_that_waits_for_its_worker(job):
    with running(job, "list(DataLoader(Stuck(), num_workers=2))") as launcher:
        result = attach(job, launcher.children()[0].pid)
    finding = result.finding("worker-hang")
    assert finding["title"].startswith("ranks 0-1 wait in all_reduce at train.py:")
    assert "rank 2 waits for worker 1, which is in read() at train.py:" in finding["title"]
    assert (result.status, finding["source"]) == (1, "os.read(os.pipe()[0], 1)")


def test_without_permission_it_gives_the_remedy_and_what_it_can_see(job: Job):
    undumpable = "import ctypes; ctypes.CDLL(None).prctl(4, 0); print(flush=True); input()"
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", undumpable], stdin=pipe, stdout=pipe) as target:
        target.stdout.readline()
        is_root = psutil.Process().uids().effective == 0
        prefix = ("setpriv", "--bounding-set=-sys_ptrace", "--inh-caps=-sys_ptrace") * is_root
        result = job.run("attach", "--seconds", "0.3", str(target.pid), prefix=prefix)
        target.stdin.write(b"\n")
    assert result.status == 3, result
    assert "--cap-add SYS_PTRACE" in result.not_examined
    assert "sleeping" in result.report["run"][f"pid {target.pid}"]
