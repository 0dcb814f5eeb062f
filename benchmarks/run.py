"""Measure ddpdoctor side by side with what it is compared to: whole processes, taken in turns."""

import argparse
import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import psutil
from forecasts import PEAKS
from PIL import Image

JOB = [sys.executable, "job.py"]
CLASSIFIER = [sys.executable, "classifier.py"]
DOCTOR = [sys.executable, "-m", "ddpdoctor"]
SCAN = [*DOCTOR, "scan-dataset", "--json", "report.json"]
# It has torchvision and transformers.
LIBRARIES = str(Path(__file__).absolute().parents[1] / ".venv-libraries/bin/python")
PHOTOS = "10000"
CLEANVISION = "import cleanvision; cleanvision.Imagelab('photos').find_issues(verbose=False)"
Row = tuple[str, str, bool]


def run(command: list[str], status: int = 0) -> float:
    started = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode != status:
        sys.exit(f"{command} ended with {done.returncode}\n{done.stdout}{done.stderr}")
    return time.perf_counter() - started


def medians(rounds: int, *commands: list[list[str]]) -> list[float]:
    """Each entry is a list of commands whose times add up."""
    times = [[sum(map(run, steps)) for steps in commands] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def peak_memory(command: list[str]) -> float:
    """The largest sum of proportional set sizes over the whole process tree, in MiB."""
    peak = 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as top:
        while top.poll() is None:
            with contextlib.suppress(psutil.Error):
                tree = [top, *top.children(recursive=True)]
                peak = max(peak, sum(process.memory_full_info().pss for process in tree))
            time.sleep(0.1)
    return peak / 2**20


def make_photos() -> None:
    if Path("photos").exists():
        return
    Path("photos").mkdir()
    random = np.random.default_rng(0)
    for number in range(int(PHOTOS)):
        coarse = Image.fromarray(random.integers(0, 256, (47, 63, 3), dtype=np.uint8))
        coarse.resize((500, 375), Image.BICUBIC).save(f"photos/{number:05}.jpg", quality=90)
    os.sync()  # or the first command competes with writing them out


def photos(rounds: int) -> Iterator[Row]:
    make_photos()
    job = ["Photos", PHOTOS]
    scan, loader, bare = medians(
        rounds, [[*SCAN, "job.py", "--", *job]], [[*JOB, *job]], [[*JOB, *job, "bare"]]
    )
    yield "JPEG scan, DataLoader pass", f"{scan:.1f} s, {loader:.1f} s", scan <= loader
    speed = bare / scan
    yield "JPEG scan, bare loops", f"{scan:.1f} s, {bare:.1f} s: {speed:.2f}", speed >= 0.9


def rows(rounds: int) -> Iterator[Row]:
    job = ["Rows", "1500000"]
    scan, loader = medians(rounds, [[*SCAN, "job.py", "--", *job]], [[*JOB, *job]])
    speed = loader / scan
    yield "small samples, DataLoader pass", f"{scan:.1f} s, {loader:.1f} s: {speed:.1f}", speed >= 4


def with_model(rounds: int) -> Iterator[Row]:
    make_photos()
    for job, goal in ((["Photos", PHOTOS], 1), (["Rows", "1500000"], 4)):
        scan, loader = medians(
            rounds, [[*SCAN, "classifier.py", "--", *job]], [[*CLASSIFIER, *job, "pass"]]
        )
        is_held = all(each["scan"]["limits"] for each in last_report()["loaders"])
        figures = f"{scan:.1f} s, {loader:.1f} s: {loader / scan:.2f}"
        yield f"{job[0]} with a model, DataLoader pass", figures, loader / scan >= goal and is_held
    small, large = (
        peak_memory([*SCAN, "classifier.py", "--", "Computed", size])
        for size in ("1000000", "10000000")
    )
    figures = f"{large:.0f}, {small:.0f} MiB"
    yield "memory with a model, 10M and 1M samples", figures, large <= 1.2 * small


def shuffle(rounds: int) -> Iterator[Row]:
    job = ["Computed", "100000000", "shuffle"]
    ours = peak_memory([*DOCTOR, "check", "classifier.py", "--", *job])
    own = peak_memory([*CLASSIFIER, *job])
    yield "check of 100M shuffled samples, the job", f"{ours:.0f}, {own:.0f} MiB", ours <= own


def folder(rounds: int) -> Iterator[Row]:
    make_photos()
    scan, other = medians(rounds, [[*SCAN, "photos"]], [[sys.executable, "-c", CLEANVISION]])
    yield "folder scan, cleanvision", f"{scan:.1f} s, {other:.1f} s", scan < other


def segfaults(rounds: int) -> Iterator[Row]:
    command = [*SCAN, "job.py", "--", "Segfaults", "100000"]
    seconds = statistics.median(run(command, status=1) for _ in range(rounds))
    findings = json.loads(Path("report.json").read_text())["findings"]
    named = [sample["index"] for finding in findings for sample in finding["samples"]]
    is_exact = named == list(range(77, 100_000, 200))
    yield "500 segfaults", f"{len(named)} named in {seconds:.0f} s", is_exact and seconds < 120


def memory(rounds: int) -> Iterator[Row]:
    def peak(*job: str) -> float:
        return statistics.median(peak_memory([*SCAN, "job.py", "--", *job]) for _ in range(rounds))

    small, large = peak("Computed", "1000000"), peak("Computed", "10000000")
    yield "memory, 10M and 1M samples", f"{large:.0f}, {small:.0f} MiB", large <= 1.2 * small
    failing = peak("Failing", "1000000")
    yield (
        "memory, 1M failing and healthy",
        f"{failing:.0f}, {small:.0f} MiB",
        failing <= 1.2 * small,
    )


def check(rounds: int) -> Iterator[Row]:
    job = ["Rows", "512"]
    cells = [[method, count] for method in ("fork", "spawn", "forkserver") for count in "12"]
    plain = [[*JOB, *job, *cell] for cell in [["loader", "0"], *cells]]
    ours, seven = medians(rounds, [[*DOCTOR, "check", "job.py", "--", *job, "loader", "2"]], plain)
    yield (
        "check, seven runs",
        f"{ours:.1f} s, {seven:.1f} s: {ours / seven:.2f}",
        ours <= 0.25 * seven,
    )


def lightning(rounds: int) -> Iterator[Row]:
    checking = [LIBRARIES, "-m", "ddpdoctor", "check", "--offline", "lightning_job.py", "--"]
    plain, two, ten = medians(
        rounds, [[LIBRARIES, "lightning_job.py", "2"]], [[*checking, "2"]], [[*checking, "10"]]
    )
    figures = f"{two:.1f} s, {plain:.1f} s: {two / plain:.2f}"
    yield "check of a Lightning job, one run", figures, two <= 3 * plain
    yield "ten loaders, two", f"{ten:.1f} s, {two:.1f} s: {ten / two:.2f}", ten <= 1.5 * two


def trainer(rounds: int) -> Iterator[Row]:
    ours, plain = medians(
        rounds, [rehearsal(LIBRARIES, "trainer_job.py")], [[LIBRARIES, "trainer_job.py"]]
    )
    is_met = ours <= 4 * plain and "resumed" in last_report()["run"]
    yield "Trainer rehearsal, one run", f"{ours:.1f} s, {plain:.1f} s: {ours / plain:.2f}", is_met


def rehearsal(python: str, *target: str) -> list[str]:
    return [python, "-m", "ddpdoctor", "rehearse", "--offline", "--json", "report.json", *target]


def last_report() -> dict:
    return json.loads(Path("report.json").read_text())


def has_ended_and_saved() -> bool:
    report = last_report()
    is_whole = report["run"].get("script") == "ran to its end" and "saved" in report["run"]
    return is_whole and report["verdict"] == "pass"


def decoder(rounds: int) -> Iterator[Row]:
    command = rehearsal(sys.executable, "--", "torchrun", "--nproc-per-node", "8", "decoder.py")
    seconds = statistics.median(run(command) for _ in range(rounds))
    size = peak_memory(command) / 1024
    is_met = seconds <= 90 and size <= 2 and has_ended_and_saved()
    yield "7B decoder on 8 ranks", f"{seconds:.0f} s, {size:.2f} GiB", is_met


def resnet(rounds: int) -> Iterator[Row]:
    make_photos()
    for number, photo in enumerate(sorted(Path("photos").iterdir())):
        place = Path("classes", "train" if number < 8000 else "val", str(number % 10))
        place.mkdir(parents=True, exist_ok=True)
        os.link(photo, place / photo.name)
    seconds = statistics.median(run(rehearsal(LIBRARIES, "resnet.py")) for _ in range(rounds))
    yield "ResNet-50 at batch 256", f"{seconds:.0f} s", seconds <= 120 and has_ended_and_saved()


H100_PEAKS = json.loads(Path(__file__).with_name("memory_peaks.json").read_text())["peaks"]


def forecast(rounds: int) -> Iterator[Row]:
    for setup, measured in PEAKS.items():
        run(rehearsal(LIBRARIES, "forecasts.py", "--", *map(str, setup)))
        share = last_report()["device_memory"]["peak_bytes"] / measured
        yield f"forecast, {setup}", f"{share:.3f} of a real GPU's peak", abs(share - 1) <= 0.1
    for number, peak in enumerate(H100_PEAKS):
        run(rehearsal(LIBRARIES, "memory_peaks.py", "--", "--train", str(number)))
        share = last_report()["device_memory"]["peak_bytes"] / peak["max_allocated_bytes"]
        name = ", ".join(f"{key} {value}" for key, value in list(peak.items())[:7])
        yield f"forecast, {name}", f"{share:.3f} of an H100's peak", abs(share - 1) <= 0.1


def main() -> int:
    parts: list[Callable[[int], Iterator[Row]]] = [photos, rows, folder, segfaults, memory, check]
    parts += [lightning, trainer, with_model, shuffle, decoder, resnet, forecast]
    names = [part.__name__ for part in parts]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--rounds", type=int, default=3)
    options, holds = parser.parse_args(), True
    with tempfile.TemporaryDirectory() as scratch:
        for script in Path(__file__).parent.glob("*.py"):
            shutil.copy(script, scratch)
        os.environ["XDG_CACHE_HOME"] = f"{scratch}/cache"
        os.chdir(scratch)
        for part in (part for part in parts if part.__name__ in options.only):
            for name, figures, is_met in part(options.rounds):
                print(f"{'ok' if is_met else 'MISSED':7}{name}: {figures}", flush=True)
                holds &= is_met
    return int(not holds)


if __name__ == "__main__":
    sys.exit(main())
