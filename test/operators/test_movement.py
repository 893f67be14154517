"""Views, concats, pads, indexing, and tensors made from nothing.

A partition that only reshapes is not worth a delegate, so such rows compute something as well.
"""

import torch
import torch.nn.functional as F
from operators.table import Row, as_test, channels_last, ints, longs, mask, wave

X, RANK6, IMAGE = (4, 5, 6), (2, 3, 2, 4, 2, 3), (2, 3, 5, 6)
PICKS = torch.tensor([3, 0, 0, 2])
TYPED = (ints(-99999, 99999, *X), longs(-9, 9, *X), ints(0, 255, *X, dtype=torch.uint8), mask(*X))


def positions(size, count):
    return lambda: torch.randperm(size)[:count]


def assigned(x, where, value):
    y = x * 2
    y[where] = value
    return y


def written_through_views(x, y):
    z = x + 1
    row, flat = z[1], z.view(-1)
    row.mul_(2)
    z.transpose(0, 2)[::2].add_(y[0, 0, 0])
    z.diagonal(0, 1, 2).zero_()
    z.chunk(2, 2)[1].relu_()
    return z, row, flat


ROWS = {
    "view": Row(
        lambda x: (
            x.tanh().view(-1, 3),
            x.reshape(2, 2, 5, 3, 2, 1).abs(),
            x.flatten(1).unflatten(0, (2, 2)).neg(),
            x.view_as(x).ravel().relu(),
        ),
        X,
    ),
    "squeeze": Row(
        lambda x: (
            x.squeeze().abs(),
            x.squeeze((0, 1, 2)).relu(),
            x.unsqueeze(-1).squeeze(0).neg(),
            x.tanh().squeeze_(2).unsqueeze_(1),
        ),
        (1, 5, 1, 6),
    ),
    "view_of_rank0": Row(
        lambda x, y: (
            x.view(1, 1).abs(),
            y.view(()).neg(),
            x.expand(3, 4),
            x.unsqueeze(0).repeat(5),
        ),
        (),
        (1, 1),
    ),
    "clone": Row(
        lambda x: (
            x.clone().abs(),
            x.detach().neg(),
            x[...].contiguous().relu(),
            F.dropout(x, 0.5, False).tanh(),
            F.dropout1d(x, 0.5, False) + 1,
            F.alpha_dropout(x) * 2,
        ),
        X,
        adds_constant=True,
    ),
    "copy": Row(
        lambda x, y: (torch.empty_like(x).copy_(y) + x, torch.zeros(4, 5, 6).copy_(x).abs()),
        X,
        (6,),
    ),
    "memory_formats": Row(
        lambda x, y: (
            x.abs().contiguous(),
            y.abs().contiguous(memory_format=torch.channels_last),
            x.flatten(1).neg(),
        ),
        channels_last(*IMAGE),
        IMAGE,
    ),
    "permute": Row(
        lambda x: (
            x.permute(0, 2, 3, 1),
            x.permute(3, 2, 1, 0),
            x.transpose(0, -2),
            x.movedim(1, -1).mT,
            x[0, 0].t(),
            x.swapaxes(0, 1),
        ),
        IMAGE,
    ),
    "permute_rank6": Row(
        lambda x: (
            x.permute(5, 3, 1, 4, 2, 0),
            x.permute(0, 1, 3, 2, 4, 5),
            x.permute(1, 0, 2, 3, 5, 4),
        ),
        RANK6,
    ),
    "permute_long_axis": Row(lambda x: x.t(), (3, 70001)),
    "permute_other_types": Row(lambda *xs: [x.permute(2, 0, 1) for x in xs], *TYPED),
    "expand": Row(
        lambda x: (x.expand(4, 5, 6), x.expand(2, -1, 3, -1), x.broadcast_to(4, 2, 6).neg()),
        (4, 1, 6),
    ),
    "repeat": Row(
        lambda x: (x.repeat(2, 1, 3), x.repeat(2, 1, 2, 1), x.tile(2), x.repeat(1, 1, 1).abs()), X
    ),
    "repeat_interleave": Row(
        lambda x: (
            x.repeat_interleave(2, 1),
            x.repeat_interleave(3, -1),
            x.repeat_interleave(2),
            x.repeat_interleave(PICKS, 0, output_size=5),
        ),
        X,
    ),
    "repeat_other_types": Row(
        lambda *xs: [x[:, :1].expand(4, 3, 6).repeat(1, 1, 2) for x in xs], *TYPED
    ),
    "cat": Row(
        lambda x, y: (
            torch.cat([x, y]),
            torch.cat([x, y * 3, x], -1),
            torch.cat([wave(4, 2, 6), y], 1),
            torch.cat([x]).abs(),
        ),
        X,
        X,
    ),
    "cat_with_empty": Row(
        lambda x: (torch.cat([x[:, :0], x, x], 1), torch.cat([torch.empty(0), x.abs(), x], 2)), X
    ),
    "cat_rank6": Row(lambda x, y: (torch.cat([x, y], 3), torch.cat([x, y], 0)), RANK6, RANK6),
    "cat_other_types": Row(
        lambda x, *xs: [
            *(torch.cat([n, n.flip(0)], 2) for n in xs),
            torch.cat([x, xs[1]]),
            torch.cat(xs[1:]),
        ],
        X,
        *TYPED,
    ),
    "cat_then_split_keeps_ranges": Row(
        lambda x, y: torch.cat([x * 640, y / 100], 1).transpose(1, 2).split(5, 2), X, X
    ),
    "cat_of_far_ranges": Row(lambda x, y: torch.cat([x * 640, y], 1), X, X),
    "stack": Row(
        lambda x, y: (
            torch.stack([x, y]),
            torch.stack([x, y, x], -1),
            torch.hstack([x, y]),
            torch.stack([x[0, 0, 0], y.max()]),
        ),
        X,
        X,
    ),
    "split": Row(
        lambda x: (
            *x.split([1, 3], 0),
            *x.chunk(2, 1),
            x.split(4, -1)[1],
            *x.tensor_split([2], 2),
            x.unbind(1)[3],
        ),
        X,
    ),
    "slice": Row(
        lambda x: (
            x[1:],
            x[:, -3:-1],
            x[..., ::2],
            x[1:99:2, ::3, 1::4],
            x.narrow(2, -2, 2),
            x[2],
            x[:, -1, 3],
        ),
        X,
    ),
    "slice_rank6": Row(lambda x: (x[1:, :2, :, 1::2, :, 1:], x[:, 1, :, :, 0]), RANK6),
    "slice_long_axis": Row(
        lambda x: (x[:, 3:69000], x[:, ::2], torch.cat([x, x], 1), F.pad(x, (2, 3))), (2, 70001)
    ),
    "slice_other_types": Row(lambda *xs: [x[1:, ::2, 1::2] for x in xs], *TYPED),
    "flip": Row(lambda x: (x.flip(0), x.flip(-1), x.flip(0, 1, 2), x.rot90(1, (1, 2))), X),
    "flip_long_rows": Row(lambda x: x.flip(1), (2, 1500)),
    "roll": Row(lambda x: (x.roll(2, 1), x.roll((-1, 7), (0, 2)), x.roll(11)), X),
    "pad": Row(
        lambda x: (
            F.pad(x, (1, 2)),
            F.pad(x, (0, 1, 2, 0, 1, 1, 1, 0), value=-5.0),
            F.pad(x, (-1, 2, 1, -2), value=0.5),
            F.pad(x, (-1, -1)),
        ),
        IMAGE,
    ),
    "pad_from_edges": Row(
        lambda x: [F.pad(x, (2, 1, 0, 3), mode) for mode in ("reflect", "replicate", "circular")],
        IMAGE,
    ),
    "pad_from_edges_1d_and_3d": Row(
        lambda x, y: (
            F.pad(x, (3, -1), "reflect"),
            F.pad(x, (0, 9), "replicate"),
            F.pad(y, (1,) * 6, "reflect"),
            F.pad(y, (1, 0) * 3, "replicate"),
        ),
        X,
        (1, 2, 3, 4, 5),
    ),
    "pad_other_types": Row(lambda *xs: [F.pad(x, (1, 2, 1, 0), value=1) for x in xs], *TYPED),
    "unfold": Row(
        lambda x: (
            x.unfold(2, 3, 1),
            x.unfold(0, 2, 2),
            x.transpose(0, 2)[1:].unfold(-2, 2, 3),
            x.unfold(1, 3, 2).unfold(2, 2, 2),
        ),
        X,
    ),
    "unfold_long_signal": Row(lambda x: x.unfold(1, 400, 160), (1, 4000)),
    "diagonal": Row(
        lambda x: (x.diagonal(), x.diagonal(-1, 2, 1), x[0, 0].diag(), x[0, :, :5].trace()), X
    ),
    "as_strided": Row(
        lambda x: (
            (y := x.relu()).as_strided((6, 20), (1, 6)),
            y.as_strided((5, 4), (2, 1), 3),
            y.as_strided((3, 4), (0, 7)),
            x.as_strided((), (), 9).abs(),
        ),
        X,
        db=(25, 55),
    ),
    "as_strided_of_views": Row(
        lambda x: (
            (y := x.tanh()).transpose(0, 2).as_strided((3, 4), (4, 1)),
            y[1:, 2].as_strided((4, 5), (6, 1)),
            y[2:].as_strided((4,), (3,), 1),
        ),
        X,
    ),
    "as_strided_channels_last": Row(
        lambda x: x.abs().as_strided((6, 5), (7, 2)), channels_last(*IMAGE)
    ),
    "index_select": Row(
        lambda x: (
            x.index_select(0, PICKS),
            x.index_select(-1, PICKS.int()),
            x[:, PICKS],
            x[PICKS, :, PICKS],
            x[..., [-1, 0]],
        ),
        X,
    ),
    "index_select_at_run_time": Row(
        lambda x, i: (x.index_select(0, i), x.index_select(-1, i), x.index_select(1, i[0])),
        X,
        longs(0, 3, 7),
    ),
    "index": Row(
        lambda x, i, j: (x[i], x[:, i, j], x[i, :, j], x[PICKS[:3], j], wave(9, 4)[i]),
        X,
        longs(-4, 3, 2, 3),
        ints(-5, 4, 3),
    ),
    "index_other_types": Row(lambda i, *xs: [x[:, i] for x in xs], longs(0, 4, 3), *TYPED),
    "index_by_argmax": Row(
        lambda x, s: x[s.argmax(-1)], X, lambda: torch.eye(4)[torch.randperm(4)]
    ),
    "gather": Row(
        lambda x, i: (
            x.gather(0, i),
            x.gather(-1, i),
            x.gather(1, PICKS.expand(2, 3, 4)),
            torch.take_along_dim(x, i[:1, :1], 2),
        ),
        X,
        longs(0, 3, 3, 5, 2),
    ),
    "gather_large": Row(lambda x, i: x.gather(1, i), (2, 3000), longs(0, 2999, 2, 9)),
    "gather_beyond_the_u55": Row(
        lambda x, i: x.gather(1, i), (1, 33000), longs(0, 32999, 1, 60), u55_cpu=["gather.default"]
    ),
    "take": Row(torch.take, X, longs(0, 119, 3, 4)),
    "index_put": Row(
        lambda x, y: (
            x.index_put((PICKS[:2],), y),
            assigned(x, (PICKS[:2], PICKS[2:]), 1.5),
            assigned(x, (..., [4, 1]), y[0, :, :2]),
        ),
        X,
        (2, 5, 6),
    ),
    "index_put_at_run_time": Row(
        lambda x, i, y: (
            x.index_put((i,), y),
            x.index_put((i, i - 4), y[:, 0]),
            assigned(x, (slice(None), i), -1.0),
        ),
        X,
        positions(4, 2),
        (2, 5, 6),
    ),
    "index_put_accumulates": Row(
        lambda x, i, y: (x.index_put((i,), y, True), x.index_add(0, PICKS[:3], y, alpha=2)),
        (5, 6),
        lambda: torch.tensor([1, 3, 1]),
        (3, 6),
        db=(28, 45),
    ),
    "index_copy": Row(
        lambda x, i, y: (
            x.index_copy(1, i, y),
            x.index_fill(2, i, 3.0),
            x.index_copy(1, PICKS[:2], y),
        ),
        X,
        positions(5, 2),
        (4, 2, 6),
    ),
    "scatter": Row(
        lambda x, i, y: (x.scatter(1, i, y), x.scatter(1, i, 2.0), x.scatter_add(1, i, y)),
        (4, 6),
        lambda: torch.rand(4, 6).argsort(1)[:, :2].contiguous(),
        (4, 2),
        db=(28, 45),
    ),
    "slice_scatter": Row(
        lambda x, y: (
            x.slice_scatter(y, 1, 1, 3),
            x.slice_scatter(y, 1, 0, None, 3),
            x.select_scatter(y[:, 0], 1, -1),
            x.slice_scatter(x.abs(), 0),
        ),
        X,
        (4, 2, 6),
    ),
    "slice_assignment": Row(
        lambda x, y: (
            assigned(x, (slice(1, 3), 0), y),
            assigned(x, (..., slice(0, None, 2)), 0),
            assigned(x, (1, 2, 3), y[0]),
        ),
        X,
        (6,),
    ),
    "written_through_views": Row(written_through_views, X, X, db=(26, 55), adds_constant=True),
    "full": Row(
        lambda x: (
            x + torch.full((6,), 2.5),
            x * torch.ones_like(x),
            x - x.new_zeros(5, 1),
            torch.full_like(x, -1).maximum(x),
            x + x.clone().fill_(3),
            x * torch.scalar_tensor(2),
        ),
        X,
        adds_constant=True,
    ),
    "arange": Row(
        lambda x: (
            x + torch.arange(6),
            x * torch.linspace(-1, 1, 6),
            x @ torch.eye(6, 3),
            x - torch.arange(1, 0, -0.2)[:, None],
        ),
        X,
        db=(30, 36),
    ),
    "fill_with_tensor": Row(lambda x, y: x + x.clone().fill_(y), X, ()),
}
test_row = as_test(ROWS)
