"""Rare faults among many small samples."""

from ..support import indexes_of


def test_small_samples_are_inspected_in_bulk_and_nothing_is_missed(job):
    result = job.script("""
        import ctypes, warnings

        class Rows(Numbers):
            spoilt = False
            def __getitem__(self, i):
                Rows.spoilt |= i == 90_000
                if i == 90_001 and self.spoilt:
                    ctypes.string_at(0)
                if i == 20_000:
                    warnings.warn("no caption")
                x = torch.ones(2, dtype=torch.float64 if i == 30_000 else None) / (i != 40_000)
                return {"x": x, "y": 1 // (i - 50_000), **({"z": 1} if i == 60_000 else {})}

        data = Rows(200_000)
    """).run("scan-dataset", "train.py:data")
    named = sorted(index for finding in result.findings() for index in indexes_of(finding))
    assert named == [20_000, 30_000, 40_000, 50_000, 60_000, 90_001], result
    assert result.finding("sample-crash")["samples"][0]["after"]["index"] == 90_000


def test_what_every_sample_does_hides_no_rare_fault(job):
    result = job.script("""
        import warnings

        class Rows(Numbers):
            def __getitem__(self, i):
                warnings.warn("the size argument is ignored")
                print("corrupt header\\n" * (i == 7000) + f"read row {i}", file=sys.stderr)
                if i == 7500:
                    warnings.warn("no caption")
                value = {8000: "inf", 8500: "nan"}.get(i, "0")
                return {"mask": torch.tensor([0, -torch.inf]), "x": torch.tensor(float(value))}

        data = Rows(9000)
    """).run("scan-dataset", "train.py:data")
    alarms = [f for f in result.findings() if f["severity"] != "note"]
    assert sorted(index for f in alarms for index in indexes_of(f)) == [7000, 7500, 8000, 8500]
