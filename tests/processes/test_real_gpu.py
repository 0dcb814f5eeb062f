"""What only a real GPU shows. These are skipped without one."""

import pytest

from ..support import indexes_of
from .test_stand_in import needs_gpu

pytestmark = needs_gpu

TRAINING = """
    class Tokens(Numbers):
        def __getitem__(self, i):
            return torch.tensor([1, 2, 50 if {is_wrong} else 3])

    net, kept = torch.nn.Embedding(50, 8).cuda(), []
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for ids in DataLoader(Tokens(400_000), 4, pin_memory=True):
        optimizer.zero_grad()
        net(ids.cuda(non_blocking=True)).sum().backward()
        optimizer.step()
        kept = {kept} + [torch.zeros(1 << 20, device="cuda")]
"""


@pytest.mark.parametrize(("kept", "alarms"), [("kept", ["device-memory"]), ("kept[-2:]", [])])
def test_a_pile_that_the_shortened_loop_never_completes(job, kept, alarms):
    result = job.script(TRAINING.format(is_wrong=False, kept=kept)).rehearse()
    assert (result.status, result.alarms()) == (len(alarms), alarms)
    assert result.report["run"]["devices"] == "CUDA, real"


def test_a_scan_names_the_sample_and_spares_the_device_its_assert(job):
    result = job.script(TRAINING.format(is_wrong="i == 777", kept="[]")).scan()
    finding = result.finding("sample-invalid")
    assert (finding["severity"], indexes_of(finding)) == ("error", [777])
    assert result.report["run"]["devices"] == "CUDA, real"


def test_a_device_side_assert_is_explained(job):
    result = job.script(TRAINING.format(is_wrong=True, kept="[]")).rehearse()
    assert result.status == 1 and "index out of range" in " ".join(result.stdout.split())
