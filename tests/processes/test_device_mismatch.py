"""Operands on two devices: what CUDA refuses, what it allows, and which tensor is named."""

import subprocess
import sys

from ..support import FORK_ONLY, PATIENCE
from .test_stand_in import needs_gpu, needs_no_gpu

# True of real CUDA, and so of the stand-in. Capitals are matrices; g is on the GPU and c is not.
MIXING = """
    import copy, io
    import torch.nn.functional as F
    from torch import nn
    from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

    c, C, i, number = torch.ones(3), torch.ones(3, 3), torch.tensor([0, 1]), torch.tensor(2.0)
    g, G, gi, mask = c.cuda(), C.cuda(), i.cuda(), c > 0

    def assigned(tensor, key, value):
        tensor.clone()[key] = value

    def reloaded(value, **options):
        file = io.BytesIO()
        torch.save(value, file)
        return torch.load(io.BytesIO(file.getvalue()), **options)

    def resumed(kind, is_moved_first, **options):
        net = nn.Linear(3, 3).cuda()
        optimizer = kind(net.parameters(), lr=0.1, **options)
        net(g).sum().backward()
        optimizer.step()
        state = reloaded(optimizer.state_dict(), map_location="cpu")
        net = nn.Linear(3, 3).to("cuda" if is_moved_first else "cpu")
        optimizer = kind(net.parameters(), lr=0.1, **options)
        optimizer.load_state_dict(state)
        net.cuda()(g).sum().backward()
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()

    def offloaded():
        table = nn.Embedding(3, 3)
        table(i).cuda().backward(G[:2].clone())
        torch.optim.Adam(table.parameters()).step()

    def packed():
        data = pack_padded_sequence(G[..., None], torch.tensor([1, 3, 2]), enforce_sorted=False)
        padded, lengths = pad_packed_sequence(nn.LSTM(1, 2).cuda()(data)[0])
        return padded + 1, lengths + c

    REFUSED = '''
        g + c; c * g; g.clone().add_(c); c - g.sum(); number.clone().add_(g.sum()); g == c; G @ c
        torch.cat([g, c]); torch.stack([g.sum(), number]); torch.where(mask, g, g); c[gi]; C[:, gi]
        g.masked_fill(mask, 0); G.gather(0, i[None]); g.index_select(0, i); assigned(g, gi, c[:2])
        nn.Linear(3, 3)(g); nn.Linear(3, 3).cuda()(c); nn.Conv1d(3, 3, 1).cuda()(C); nn.BatchNorm1d(3)(G)
        nn.Embedding(3, 3).cuda()(i); nn.LSTM(3, 3).cuda()(G, (C[:1], C[:1])); nn.Linear(3, 3).cuda().to("cpu")(g)
        F.cross_entropy(G[:2], i); nn.CrossEntropyLoss(c)(G[:2], gi); F.mse_loss(g, c)
        nn.MultiheadAttention(3, 1).cuda()(G, G, G, attn_mask=C); pack_padded_sequence(G, gi + 1)
        g + torch.from_numpy(np.ones(3)); g + torch.FloatTensor([1, 2, 3]); g + torch.Tensor(3)
        g + g.cpu(); g + torch.tensor([g[0], g[1], g[2]]); g + reloaded(g, map_location="cpu")
        g + copy.deepcopy(c); g + torch.zeros(3, device=c.device); g + next(iter(DataLoader(C)))
        resumed(torch.optim.Adam, False); resumed(torch.optim.SGD, False, momentum=0.9)
        resumed(torch.optim.AdamW, False, foreach=True)
    '''
    ALLOWED = '''
        g + number; number * g; g.sum() / number; g.clone().mul_(number); torch.where(g > 0, number, g)
        g[i]; g[mask]; G[i, gi]; c[gi[0]]; c[: gi[1]]; c.repeat(gi[1]); g.masked_fill(g > 0, number)
        g.clone().copy_(c); c.clone().copy_(g); assigned(G, 0, c); assigned(c, slice(2), g[:2])
        assigned(g, i, g[:2]); assigned(g, mask, number); c.view_as(g) + c; c.to(g) + g; c.type_as(g) + g
        g[gi.histc(2, 0, 1)] + g[:2]; g.new_tensor([1.0]) + g; torch.zeros_like(g) + g; torch.ones(3, device=g.device) + g
        packed(); offloaded(); F.ctc_loss(G[:, None].log_softmax(2), gi[None, 1:], i[1:] + 2, i[1:])
        nn.LazyLinear(3).cuda()(g); nn.DataParallel(nn.Linear(3, 3), [0])(C) + G; nn.Linear(3, 3).to(g)(g)
        torch.distributions.Normal(0.0, 1.0).log_prob(g); g + reloaded(g); torch.eye(3).to_sparse().cuda() @ G
        resumed(torch.optim.Adam, True); resumed(torch.optim.AdamW, True, fused=True)
        resumed(torch.optim.AdamW, True, capturable=True); resumed(torch.optim.RMSprop, True, capturable=True)
        resumed(torch.optim.AdamW, True, foreach=True); g.cpu().type(torch.LongTensor) + c
        torch.jit.trace(lambda x: x + 1, g)(g).to(g.device) + g; torch.ones(3, device=torch.from_dlpack(g).device) + g
    '''

    def is_refused(code):
        try:
            eval(code)
        except RuntimeError as error:
            print(code, error)
            return True
        return False

    wrong = [
        code
        for table, expected in ((REFUSED, True), (ALLOWED, False))
        for line in table.strip().splitlines()
        for code in line.strip().split("; ")
        if is_refused(code) != expected
    ]
    assert not wrong, wrong
    assert isinstance(c, torch.FloatTensor) and not isinstance(i, torch.FloatTensor)
"""


@needs_no_gpu
def test_the_stand_in_refuses_what_cuda_does(job):
    job.script(MIXING).rehearse().assert_ran_to_its_end()


@needs_gpu
def test_real_cuda_refuses_the_same(job):
    job.script(MIXING)
    subprocess.run([sys.executable, "train.py"], cwd=job.folder, check=True, timeout=PATIENCE)


@needs_no_gpu
def test_labels_that_validation_leaves_behind_are_named(job):
    result = job.script("""
        net, loader = torch.nn.Linear(2, 2).cuda(), DataLoader(StackDataset(Numbers(), Numbers()), 4)
        for x, y in loader:
            (net(x.cuda()) - y.cuda()).sum().backward()
        for x, labels in loader:
            (net(x.cuda()) - labels).sum()
    """).run("rehearse", *FORK_ONLY, "--workers", "0", "train.py")
    finding = result.finding("device-mismatch")
    assert (finding["title"], finding["simulated"]) == ("labels is left on the CPU", True)
    assert "for x, labels in loader" in result.stdout and result.alarms() == ["device-mismatch"]
