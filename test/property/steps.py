"""What a random program is made of. A step adds any lines that it needs, and returns its last."""

from __future__ import annotations

import math

_FUNCTIONS = (
    *("F.relu({})", "F.relu({})", "F.relu6({})", "F.gelu({})", "F.silu({})", "F.hardswish({})"),
    *("F.hardsigmoid({})", "F.leaky_relu({}, 0.1)", "F.elu({})", "F.mish({})", "F.softplus({})"),
    *("{}.sigmoid()", "{}.tanh()", "{}.abs()", "{}.neg()", "{}.sin()", "{}.erf()", "{}.square()"),
    *("{}.clamp(-0.5, 0.8)", "{}.clamp(max=0.3)", "{}.clamp(max=2).exp()", "(1 - {})", "({} / 3)"),
    *("({} * 2)", "({} * -0.7)", "({} + 1.5)", "({}.abs() + 1).log()", "({}.abs() + 1).rsqrt()"),
)


def function(g):
    return g.choice(_FUNCTIONS).format(g.operand())


def binary(g):
    x = g.operand()
    forms = ("{} + {}", "{} + {}", "{} - {}", "{} * {}", "{} * {}", "{} + 2 * {}")
    forms += ("torch.maximum({}, {})", "torch.minimum({}, {})", "torch.sub({}, {}, alpha=0.5)")
    forms += ("{} / ({}.abs() + 1)", "{} * {}.sigmoid()")
    return g.choice(forms).format(*g.sample([x, g.partner(x)], 2))


def _mask(g, x):
    if g.chance(0.3):
        source = f"torch.rand({g.broadcasting(g.shape(x))}) < 0.5"
        return g.input(source) if g.chance(0.6) else g.part(source)
    other = g.partner(x) if g.chance(0.5) else f"{g.values[x].mean():.2}"
    mask = g.line(f"{x} {g.one_of('<', '>', '<=', '>=')} {other}")
    if g.chance(0.3):
        return g.line(g.one_of(f"~{mask}", f"{mask} {g.choice('&|^')} ({x}.abs() < 0.7)"))
    return mask


def masked(g):
    x = g.operand()
    mask, form = _mask(g, x), g.randrange(5)
    if form < 2:
        return f"torch.where({mask}, {', '.join(g.sample([x, g.partner(x)], 2))})"
    return (f"{x}.masked_fill({mask}, -1.5)", f"{x} * {mask}", f"{x} + {mask}.float()")[form - 2]


def convolution(g):
    x = g.operand(3, 4, 4, 4, 4, 5)
    _, channels, *sides = g.shape(x)
    groups = g.one_of(1, 1, 1, channels, channels, 2 - channels % 2)
    out = groups * (g.depth() if groups < 3 else g.one_of(1, 1, 1, 2))
    wild = g.chance(0.3)
    kernel = [g.randint(1, 6) if wild else g.one_of(1, 3, 3) for _ in sides]
    stride = [g.randint(1, 5) if wild else g.one_of(1, 1, 2) for _ in sides]
    dilation = [g.randint(1, 4) if wild and g.chance(0.5) else 1 for _ in sides]
    padding = [g.randint(0, k // 2 * d) for k, d in zip(kernel, dilation, strict=True)]
    kind, extra = "Conv", ""
    if g.chance(0.15) and len(sides) < 3:
        kind, extra = "ConvTranspose", f", output_padding={[g.randrange(s) for s in stride]}"
    elif g.chance(0.1):
        extra = f", padding_mode={g.one_of('reflect', 'replicate', 'circular')!r}"
    layer = (
        f"nn.{kind}{len(sides)}d({channels}, {out}, {kernel}, {stride}, {padding}, "
        f"dilation={dilation}, groups={groups}, bias={g.chance(0.7)}{extra})"
    )
    result = f"{g.part(layer)}({x})"
    if g.chance(0.25):
        result = f"{g.part(f'varied(nn.BatchNorm{len(sides)}d({out}))')}({g.line(result)})"
    return result


def linear(g):
    x = g.operand()
    return f"{g.part(f'nn.Linear({g.shape(x)[-1]}, {g.depth()}, {g.chance(0.7)})')}({x})"


def matmul(g):
    x = g.operand(2, 3, 4)
    *batch, _, depth = g.shape(x)
    if g.chance(0.4):
        return f"{x} @ {g.partner(x, g.shape(x))}.transpose(-1, -2)"
    return f"{x} @ {g.partner(x, [*g.one_of(batch, batch, []), depth, g.depth()])}"


def pool(g):
    x = g.operand(3, 4, 4, 4)
    sides = g.shape(x)[2:]
    kind = g.one_of("max", "avg")
    if g.chance(0.25):
        size = [g.one_of(1, g.randint(1, side)) for side in sides]
        return f"F.adaptive_avg_pool{len(sides)}d({x}, {size})"
    kernel = [g.one_of(1, 2, 2, 3, 3, 4, 5) for _ in sides]
    stride, padding = [g.one_of(1, 2, k) for k in kernel], [g.randint(0, k // 2) for k in kernel]
    extra = f", count_include_pad={g.chance(0.5)}" if kind == "avg" else ""
    window = f"{kernel}, {stride}, {padding}, ceil_mode={g.chance(0.2)}{extra}"
    return f"F.{kind}_pool{len(sides)}d({x}, {window})"


def resize(g):
    x = g.operand(4)
    if g.chance(0.25):
        return f"F.{g.one_of('pixel_shuffle', 'pixel_unshuffle')}({x}, 2)"
    size = g.one_of("scale_factor=2", f"scale_factor={g.randint(2, 4)}", "size=(5, 9)")
    mode = g.one_of("'nearest'", f"'bilinear', align_corners={g.chance(0.5)}")
    return f"F.interpolate({x}, {size}, mode={mode})"


def norm(g):
    x = g.operand(2, 3, 3, 4, 4)
    shape = g.shape(x)
    g.require(min(shape[-1], math.prod(shape[1:]) // 2) > 3)  # of two numbers, a norm is a sign
    layer = g.one_of(
        f"nn.LayerNorm({shape[-1]})",
        f"nn.LayerNorm({shape[-2:]})",
        f"nn.RMSNorm({shape[-1]}, 1e-5)",
        f"nn.GroupNorm({g.one_of(1, 2 - shape[1] % 2)}, {shape[1]})",
        f"nn.BatchNorm{max(len(shape) - 2, 1)}d({shape[1]})",
        f"nn.InstanceNorm{max(len(shape) - 2, 1)}d({shape[1]}, affine=True)",
        f"nn.PReLU({shape[1]})",
        None,
    )
    g.require(len(shape) > 2 or "Instance" not in str(layer))
    return f"{g.part(f'varied({layer})')}({x})" if layer else f"F.normalize({x}, dim=-1)"


def softmax(g):
    x = g.operand()
    if len(shape := g.shape(x)) > 1 and g.chance(0.25):
        future = g.part(f"torch.ones({shape[-2:]}).triu(1).bool()")
        return f"{x}.masked_fill({future}, -torch.inf).softmax(-1)"
    return f"{x}.{g.one_of('softmax', 'softmax', 'log_softmax')}({g.axis(x)})"


def attention(g):
    x = g.operand(3, 4)
    shape = g.shape(x)
    if len(shape) == 3 and g.chance(0.15):
        heads = 2 - shape[2] % 2
        layer = g.part(f"nn.MultiheadAttention({shape[2]}, {heads}, batch_first=True)")
        return f"{layer}({x}, {x}, {x}, need_weights=False)[0]"
    mask = g.one_of("", "", ", is_causal=True", None)
    if mask is None:
        allowed = f"(torch.rand({[shape[-2]] * 2}) < 0.6) | torch.eye({shape[-2]}).bool()"
        mask = f", {g.one_of(g.input, g.part)(allowed)}"
    keys, values = (g.partner(x, shape) for _ in range(2))
    return f"F.scaled_dot_product_attention({x}, {keys}, {values}{mask})"


def recurrent(g):
    x = g.operand(2)
    g.require(g.chance(0.5))  # they are slow to lower
    kind = g.one_of("GRU", "LSTM", "RNN")
    cell = g.part(f"nn.{kind}Cell({g.shape(x)[1]}, {g.depth()})")
    return f"{cell}({x})" + "[0]" * (kind == "LSTM")


def reduce(g):
    x = g.operand()
    axes = sorted({g.axis(x) % len(g.shape(x)) for _ in range(g.one_of(1, 1, 2))})
    kind = g.one_of("sum", "mean", "mean", "amax", "amin", "var", "cumsum", "argmax", "max")
    if kind in ("cumsum", "argmax", "max"):
        return f"{x}.{kind}({axes[0]})" + ".values" * (kind == "max")
    g.require(kind != "var" or math.prod(g.shape(x)[axis] for axis in axes) > 2)
    return f"{x}.{kind}({axes}, keepdim={g.chance(0.6)})"


def permute(g):
    x = g.operand(2, 3, 4, 5)
    rank = len(g.shape(x))
    order = g.one_of(f"permute({g.sample(range(rank), rank)})", f"transpose({g.axis(x)}, -1)")
    return f"{x}.{order}" + ".contiguous()" * g.chance(0.3)


def reshape(g):
    x = g.operand()
    shape, rest = [], math.prod(g.shape(x))
    for _ in range(g.randint(0, 3)):
        shape.append(g.choice([n for n in range(1, 17) if rest % n == 0]))
        rest //= shape[-1]
    forms = (f"reshape({[*shape, rest]})", f"flatten({g.axis(x)})", f"unsqueeze({g.axis(x)})")
    return f"{x}.{g.choice(forms)}"


def _index(g, x, steps=(1, 1, 1, 2, 3)):
    def along(size):
        start = g.randrange(size // 2 + 1)
        part = f"{start}:{g.randint(max(start + 1, size // 2), size + 1)}:{g.choice(steps)}"
        return g.one_of(":", ":", ":", part, part, part, str(g.randrange(size)))

    return f"{x}[{', '.join(map(along, g.shape(x)))}]"


def index(g):
    return _index(g, g.operand())


def move(g):
    x = g.operand()
    axis, shape = g.axis(x), g.shape(x)
    if g.chance(0.2):
        picks = f"torch.randint({shape[axis]}, [{g.randint(1, 9)}])"
        return f"{x}.index_select({axis}, {g.one_of(g.part, g.part, g.input)(picks)})"
    return g.one_of(
        f"{x}.flip({axis})",
        f"{x}.roll({g.randint(-3, 3)}, {axis})",
        f"{x}.repeat({[g.one_of(1, 1, 2, 3) for _ in shape]})",
        f"{x}.repeat_interleave(2, {axis})",
        f"{x}.expand({[3 if size == 1 and g.chance(0.5) else size for size in shape]})",
        f"{x}.chunk(2, {axis})[-1]",
        f"F.glu({x}, {axis})",
        f"{x}.tril()",
        f"{x}.clone()",
    )


def pad(g):
    x = g.operand()
    amounts = [g.one_of(0, 0, 1, 1, 2, 3, -1) for _ in range(2 * g.randint(1, 2))]
    how = g.one_of("", "", ", value=0.5", ", 'reflect'", ", 'replicate'")
    g.require(min(amounts) >= 0 or "'" not in how)
    return f"F.pad({x}, {amounts}{how})"


def concat(g):
    x = g.operand()
    axis, shape = g.axis(x), g.shape(x)
    if g.chance(0.2):
        return f"torch.stack([{x}, {g.partner(x, shape)}], {axis})"
    parts = [x]
    for _ in range(g.one_of(1, 1, 2)):
        shape[axis] = g.one_of(shape[axis], g.randint(1, 8))
        parts.append(g.partner(x, list(shape)))
    return f"torch.cat([{', '.join(g.sample(parts, len(parts)))}], {axis})"


def in_place(g):
    """On a whole tensor or through a view of it. The tensor itself is read afterwards."""
    x = g.operand()
    own = g.line(g.one_of(f"{x}.clone()", f"{x} * 0.5", f"{x}.tanh()"))
    view = g.one_of(own, _index(g, own), _index(g, own), f"{own}.transpose(0, -1)")
    edit = g.one_of("relu_()", "mul_(2)", "add_(1)", "sigmoid_()", "clamp_(-0.3, 0.4)", "zero_()")
    if view == own and g.chance(0.7):
        edit = f"{g.one_of('add_', 'mul_', 'sub_', 'copy_')}({g.partner(x)})"
    return f"({view}.{edit}, {own})[1]"


def state(g):
    x = g.operand()
    shape = g.shape(x)
    if g.chance(0.3):
        cache = g.part(f"torch.zeros({[*shape[:-1], 2 * shape[-1]]})")
        extended = g.line(f"torch.cat([{cache}[..., {shape[-1]}:], {x}], -1)")
        return f"({cache}.copy_({extended}), {extended})[1]"
    kept = g.part(f"torch.{g.one_of('zeros', 'randn')}({shape})")
    return g.one_of(
        f"{kept}.add_({x}) * 0.5",
        f"{kept}.copy_({kept} * 0.5 + {x}).tanh()",
        f"({x} - {kept}, {kept}.copy_({x}))[0]",
    )


def embedding(g):
    g.require(not g.values)
    rows = g.randint(2, 40)
    ids = g.input(f"torch.randint({rows}, [{g.one_of(1, 2)}, {g.randint(1, 8)}])")
    return f"{g.part(f'nn.Embedding({rows}, {g.depth()})')}({ids})"


def on_the_cpu(g):
    """The flow keeps every ``nn.Sigmoid`` and ``nn.Tanhshrink`` from the NPU, each in its way."""
    x = g.operand()
    if g.chance(0.3):
        return f"{x}.topk({g.randint(1, g.shape(x)[-1])}).values"
    return f"{g.part(g.one_of('nn.Sigmoid()', 'nn.Tanhshrink()'))}({x})"


STEPS = [
    *[convolution] * 7,
    *[function, binary] * 5,
    *[pool, permute, reduce, index, concat] * 3,
    *[linear, matmul, norm, reshape, move, masked, resize, on_the_cpu] * 2,
    *[softmax, attention, pad, in_place] * 2,
    *[state, recurrent, embedding],
]
