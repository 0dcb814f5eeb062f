"""Streams that are scanned by several workers."""

SHARDS = """
    import ctypes, itertools

    class Shards(IterableDataset):
        {members}
        def __iter__(self):
            worker = get_worker_info()
            {first}
            for number in range(worker.id, 4, {stride}):
                for line in open(f"{{number}}.txt"):
                    yield len(ctypes.string_at(0)) if "crash" in line else int(line)

    loader = DataLoader(Shards(), 2, num_workers=2)
"""


def shards(job, last_lines=("1", "1", "1", "1"), members="", first="", stride="worker.num_workers"):
    for number, line in enumerate(last_lines):
        job.write(f"{number}.txt", f"1\n1\n{line}\n")
    return job.script(SHARDS.format(members=members, first=first, stride=stride))


def test_a_stream_that_holds_its_worker_count_is_read_whole(job):
    members = "def __init__(self): self.num_workers = 2"
    result = shards(job, members=members, stride="self.num_workers").scan()
    result.assert_passes()
    assert result.report["loaders"][0]["scan"]["scanned"] == 12
