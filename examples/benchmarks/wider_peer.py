"""The PyTorch twins of the models in ordinary/wider/, which ordinary_peer.py times."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

NODES, EDGES, EXPERTS, INNER, STATE = 5_000, 40_000, 8, 128, 16


def attend(qkv: Tensor) -> Tensor:
    q, k, v = qkv.unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


class ResBlock(nn.Module):
    def __init__(self, i: int, o: int) -> None:
        super().__init__()
        self.n1, self.c1, self.time = nn.GroupNorm(8, i), nn.Conv2d(i, o, 3, padding=1), nn.Linear(128, o)
        self.n2, self.c2 = nn.GroupNorm(8, o), nn.Conv2d(o, o, 3, padding=1)
        self.skip = nn.Identity() if i == o else nn.Conv2d(i, o, 1)

    def forward(self, x: Tensor, when: Tensor) -> Tensor:
        h = self.c1(F.silu(self.n1(x))) + self.time(F.silu(when))[:, :, None, None]
        return self.c2(F.silu(self.n2(h))) + self.skip(x)


class Ddpm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.t1, self.t2, self.stem = nn.Linear(32, 128), nn.Linear(128, 128), nn.Conv2d(3, 32, 3, padding=1)
        self.d1, self.down, self.d2 = ResBlock(32, 32), nn.Conv2d(32, 32, 3, 2, 1), ResBlock(32, 64)
        self.attn_norm, self.qkv, self.proj = nn.GroupNorm(8, 64), nn.Linear(64, 192), nn.Linear(64, 64)
        self.mid, self.up, self.u1 = ResBlock(64, 64), nn.Conv2d(64, 32, 3, padding=1), ResBlock(64, 32)
        self.norm, self.head = nn.GroupNorm(8, 32), nn.Conv2d(32, 3, 3, padding=1)

    def forward(self, images: Tensor, noise: Tensor) -> Tensor:
        t = (torch.arange(len(images), dtype=images.dtype) + 0.5) / len(images)
        angle = (t * math.pi / 2).view(-1, 1, 1, 1)
        x = images * angle.cos() + noise * angle.sin()
        phases = 100 * t[:, None] * (torch.arange(16, dtype=images.dtype) * -0.5).exp()
        when = self.t2(F.silu(self.t1(torch.cat([phases.sin(), phases.cos()], 1))))

        skip = self.d1(self.stem(x), when)
        h = self.d2(self.down(skip), when)
        h = h + self.proj(attend(self.qkv(self.attn_norm(h).flatten(2).mT))).mT.reshape(h.shape)
        h = self.up(F.interpolate(self.mid(h, when), scale_factor=2))
        h = self.u1(torch.cat([h, skip], 1), when)
        return F.mse_loss(self.head(F.silu(self.norm(h))), noise)


class GraphAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lin = nn.Linear(64, 64)
        self.att_src, self.att_dst = (nn.Parameter(torch.randn(4, 16) * 0.3) for _ in range(2))

    def forward(self, x: Tensor, src: Tensor, dst: Tensor) -> Tensor:
        h = self.lin(x).view(NODES, 4, 16)
        e = (h * self.att_src).sum(2).index_select(0, src) + (h * self.att_dst).sum(2).index_select(0, dst)
        e = F.leaky_relu(e, 0.2)
        top = e.new_zeros(NODES, 4).scatter_reduce_(
            0, dst[:, None].expand_as(e), e.detach(), "amax", include_self=False
        )
        e = (e - top.index_select(0, dst)).exp()
        alpha = e / e.new_zeros(NODES, 4).index_add_(0, dst, e).index_select(0, dst)
        messages = h.index_select(0, src) * alpha[:, :, None]
        return messages.new_zeros(h.shape).index_add_(0, dst, messages).flatten(1)


class Gnn(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers, self.head = nn.ModuleList(GraphAttention() for _ in range(2)), nn.Linear(64, 7)

    def forward(self, x: Tensor, graph: Tensor) -> Tensor:
        src, dst, labels = graph.split([EDGES, EDGES, NODES])
        for layer in self.layers:
            x = F.elu(layer(x, src, dst))
        return F.cross_entropy(self.head(x), labels)


class FeedForward(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.fc1, self.fc2 = nn.LayerNorm(144), nn.Linear(144, 576), nn.Linear(576, 144)

    def forward(self, x: Tensor) -> Tensor:
        return x + 0.5 * self.fc2(F.silu(self.fc1(self.norm(x))))


class Speech(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.sub1, self.sub2, self.ff1 = nn.Conv1d(80, 144, 3, 2, 1), nn.Conv1d(144, 144, 3, 2, 1), FeedForward()
        self.attn_norm, self.qkv, self.proj = nn.LayerNorm(144), nn.Linear(144, 432), nn.Linear(144, 144)
        self.conv_norm, self.pw1, self.pw2 = nn.LayerNorm(144), nn.Conv1d(144, 288, 1), nn.Conv1d(144, 144, 1)
        self.dw, self.bn = nn.Conv1d(144, 144, 15, padding=7, groups=144, bias=False), nn.BatchNorm1d(144)
        self.ff2, self.norm, self.head = FeedForward(), nn.LayerNorm(144), nn.Linear(144, 32)

    def forward(self, mels: Tensor, labels: Tensor) -> Tensor:
        x = self.ff1(self.sub2(self.sub1(mels).relu()).relu().mT)
        x = x + self.proj(attend(self.qkv(self.attn_norm(x))))
        x = x + self.pw2(F.silu(self.bn(self.dw(F.glu(self.pw1(self.conv_norm(x).mT), 1))))).mT
        logits = self.head(self.norm(self.ff2(x)))
        b, frames, _ = logits.shape
        return F.ctc_loss(logits.float().log_softmax(-1).transpose(0, 1), labels, [frames] * b, [labels.shape[1]] * b)


class Expert(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.w1, self.w2, self.w3 = (nn.Linear(*d, bias=False) for d in [(128, 256), (256, 128), (128, 256)])

    def forward(self, x: Tensor) -> Tensor:
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


class Moe(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.gate = nn.Linear(128, 128), nn.Linear(128, EXPERTS, bias=False)
        self.experts = nn.ModuleList(Expert() for _ in range(EXPERTS))

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        x = self.embed(x)
        probs = self.gate(x).softmax(-1)
        top, chosen = probs.topk(2)
        weights, out = top / top.sum(1, keepdim=True), torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            rows, ranks = torch.where(chosen == index)
            if len(rows):
                out.index_add_(0, rows, (expert(x.index_select(0, rows)) * weights[rows, ranks, None]).to(out.dtype))
        shares = chosen.flatten().bincount(minlength=EXPERTS) / len(x)
        return F.mse_loss(x + out, y) + 0.08 * (probs.mean(0) * shares).sum()


class Recsys(nn.Module):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, 32, sparse=True) for _ in range(4))
        self.b1, self.b2 = nn.Linear(13, 128), nn.Linear(128, 32)
        self.t1, self.t2, self.t3 = nn.Linear(42, 256), nn.Linear(256, 128), nn.Linear(128, 1)
        self.rows, self.columns = torch.tril_indices(5, 5, -1)

    def forward(self, dense: Tensor, ids: Tensor) -> Tensor:
        dense = self.b2(self.b1(dense).relu()).relu()
        fields = torch.stack([dense, *(table(ids[:, i]) for i, table in enumerate(self.tables))], 1)
        h = self.t1(torch.cat([dense, (fields @ fields.mT)[:, self.rows, self.columns]], 1)).relu()
        return F.binary_cross_entropy_with_logits(self.t3(self.t2(h).relu()).squeeze(1), ids[:, 4].to(h.dtype))


class ConvBn(nn.Module):
    def __init__(self, i: int, o: int, kernel: int = 1, stride: int = 1, groups: int = 1) -> None:
        super().__init__()
        self.conv, self.bn = nn.Conv2d(i, o, kernel, stride, kernel // 2, groups=groups, bias=False), nn.BatchNorm2d(o)

    def forward(self, x: Tensor) -> Tensor:
        return self.bn(self.conv(x))


class InvertedResidual(nn.Module):
    def __init__(self, i: int, o: int, stride: int) -> None:
        super().__init__()
        wide = 4 * i
        self.expand, self.depthwise, self.project = (
            ConvBn(i, wide),
            ConvBn(wide, wide, 3, stride, wide),
            ConvBn(wide, o),
        )
        self.se1, self.se2 = nn.Linear(wide, i), nn.Linear(i, wide)

    def forward(self, x: Tensor) -> Tensor:
        h = F.relu6(self.depthwise(F.relu6(self.expand(x))))
        h = self.project(h * self.se2(self.se1(h.mean((2, 3))).relu()).sigmoid()[:, :, None, None])
        return h + x if h.shape == x.shape else h


class ConvNext(nn.Module):
    def __init__(self, c: int) -> None:
        super().__init__()
        self.dw, self.norm = nn.Conv2d(c, c, 7, padding=3, groups=c), nn.LayerNorm(c, 1e-6)
        self.fc1, self.fc2, self.gamma = nn.Linear(c, 4 * c), nn.Linear(4 * c, c), nn.Parameter(torch.full((c,), 0.5))

    def forward(self, x: Tensor) -> Tensor:
        h = self.fc2(F.gelu(self.fc1(self.norm(self.dw(x).permute(0, 2, 3, 1))))) * self.gamma
        return x + h.permute(0, 3, 1, 2)


class Mobile(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.head = ConvBn(3, 16, 3, 2), nn.Linear(64, 10)
        self.inverted = nn.Sequential(*(InvertedResidual(*d) for d in [(16, 16, 1), (16, 32, 2), (32, 64, 1)]))
        self.next = nn.Sequential(ConvNext(64), ConvNext(64))

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(self.head(self.next(self.inverted(F.relu6(self.stem(x)))).mean((2, 3))), y)


class Pinn(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers, self.head = nn.ModuleList(nn.Linear(i, 64) for i in [2, 64, 64, 64]), nn.Linear(64, 1)

    def u(self, h: Tensor) -> Tensor:
        for layer in self.layers:
            h = layer(h).tanh()
        return self.head(h).squeeze(1)

    def forward(self, inner: Tensor, initial: Tensor) -> Tensor:
        inner = inner.detach().requires_grad_()
        u = self.u(inner)
        u_x, u_t = torch.autograd.grad(u.sum(), inner, create_graph=True)[0].unbind(1)
        u_xx = torch.autograd.grad(u_x.sum(), inner, create_graph=True)[0][:, 0]
        residual = u_t + u * u_x - 0.5 * u_xx
        return 10 * residual.square().mean() + F.mse_loss(self.u(initial), (-math.pi * initial[:, 0]).sin())


class Ssm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.emb, self.norm, self.in_proj = nn.Embedding(64, 64), nn.RMSNorm(64, 1e-5), nn.Linear(64, 2 * INNER, False)
        self.conv = nn.Conv1d(INNER, INNER, 4, padding=3, groups=INNER)
        self.x_proj, self.dt_proj = nn.Linear(INNER, 4 + 2 * STATE, False), nn.Linear(4, INNER)
        self.a_log, self.d = nn.Parameter(torch.rand(INNER, STATE) * 3 - 2), nn.Parameter(torch.ones(INNER))
        self.out_proj, self.head = nn.Linear(INNER, 64, False), nn.Linear(64, 64)

    def scan(self, u: Tensor) -> Tensor:
        low, b, c = self.x_proj(u).split([4, STATE, STATE], 2)
        delta, a = F.softplus(self.dt_proj(low)), -self.a_log.exp()
        state, outputs = u.new_zeros(len(u), INNER, STATE), []
        for delta_t, driven_t, b_t, c_t in zip(*(z.unbind(1) for z in (delta, delta * u, b, c)), strict=True):
            state = (delta_t[:, :, None] * a).exp() * state + driven_t[:, :, None] * b_t[:, None]
            outputs.append((state * c_t[:, None]).sum(2))
        return torch.stack(outputs, 1) + u * self.d

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        h = self.emb(x)
        u, gate = self.in_proj(self.norm(h)).chunk(2, -1)
        u = self.conv(u.mT)[:, :, : x.shape[1]].mT
        h = h + self.out_proj(self.scan(F.silu(u)) * F.silu(gate))
        return F.cross_entropy(self.head(h).flatten(0, 1), y.flatten())


def graph() -> Tensor:
    src, dst = torch.randint(NODES, (2, EDGES - NODES))
    return torch.cat([src, torch.arange(NODES), dst, torch.arange(NODES), torch.randint(7, (NODES,))])


def clicks(rows: int) -> Tensor:
    return torch.cat([torch.randint(rows, (2048, 4)), torch.randint(2, (2048, 1))], 1)


def make(name: str) -> tuple[nn.Module, Tensor, Tensor]:
    """A model, and the inputs and targets of its one batch."""
    randn, ids = torch.randn, torch.randint
    match name:
        case "ddpm":
            return Ddpm(), randn(4, 3, 32, 32), randn(4, 3, 32, 32)
        case "gnn":
            return Gnn(), randn(NODES, 64), graph()
        case "speech":
            return Speech(), randn(8, 80, 400), ids(1, 32, (8, 20))
        case "moe":
            return Moe(), randn(2048, 128), randn(2048, 128)
        case "recsys" | "recsys-1m":
            rows = 1_000_000 if name == "recsys-1m" else 200_000
            return Recsys(rows), randn(2048, 13), clicks(rows)
        case "mobile":
            return Mobile(), randn(8, 3, 64, 64), ids(10, (8,))
        case "pinn":
            return Pinn(), randn(4096, 2), F.pad(randn(256, 1), (0, 1))
        case "ssm":
            return Ssm(), ids(64, (8, 64)), ids(64, (8, 64))
    raise SystemExit(f"there is no model {name}")
