"""Small decoders with a KV cache, and what a step of one costs in its library."""

import functools
import re
import subprocess

import torch
import torch.nn.functional as F
from torch import nn

import torch_ethosu
from codegen import native


def by_index_copy(cache, at, rows):
    cache.index_copy_(2, at, rows)


def by_index_put(cache, at, rows):
    cache[:, :, at] = rows


def from_the_end(cache, at, rows):
    cache[:, :, at - cache.shape[2]] = rows


def by_slice(cache, at, rows):
    cache[:, :, 1 : 1 + rows.shape[2]] = rows


def by_two_indices(cache, at, rows):
    cache[torch.zeros_like(at), :, at] = rows[0].transpose(0, 1)


def by_scatter(cache, at, rows):
    cache.scatter_(2, at.view(1, 1, -1, 1).expand_as(rows), rows)


class Layer(nn.Module):
    def __init__(self, width, heads, context, write):
        super().__init__()
        self.heads, self.write, self.norm = (
            heads,
            write,
            nn.RMSNorm(width, elementwise_affine=False),
        )
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        for name in ("keys", "values"):  # as if a prefix were in them
            self.register_buffer(name, torch.randn(1, heads, context, width // heads) / 4)

    def forward(self, x, at, mask):
        normed = self.norm(x)
        q, k, v = (
            each(normed).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for each in (self.q, self.k, self.v)
        )
        self.write(self.keys, at, k)
        self.write(self.values, at, v)
        mixed = F.scaled_dot_product_attention(q, self.keys, self.values, mask)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.silu(self.up(self.norm(x))))


class Decoder(nn.Module):
    def __init__(self, width=32, heads=2, depth=1, context=64, write=by_index_copy):
        super().__init__()
        torch.manual_seed(0)
        self.width, self.context = width, context
        self.layers = nn.ModuleList(Layer(width, heads, context, write) for _ in range(depth))
        self.eval()

    def forward(self, x, at):
        mask = torch.arange(self.context) <= at[:, None]
        for layer in self.layers:
            x = layer(x, at, mask)
        return x

    def call(self, start, count=1):
        return torch.rand(1, count, self.width) - 0.5, torch.arange(start, start + count)

    def conversation(self, prompt, steps=3):
        """Returns the calls of a prompt and some steps."""
        decodes = [("decode", self.call(prompt + step)) for step in range(steps)]
        return [("prefill", self.call(0, prompt)), *decodes]


def compile_step(model, target, **options):
    calls = [model.call(at % 6) for at in range(24)]
    options |= {"calibration": calls, "plain_calibration": True}
    return torch_ethosu.compile(model, calls[0], target, **options)


def compile_methods(model, target, prompt, **options):
    calls = model.conversation(prompt, 6)
    options |= {"methods": dict(calls), "calibration": calls, "plain_calibration": True}
    return torch_ethosu.compile(model, target=target, **options)


@functools.cache
def prefill_and_decode(target):
    model = Decoder(width=64, context=32)
    return model, compile_methods(model, target, 16)


def bytes_written_by_the_cpu(pte, folder, function="model_run"):
    """Returns how many bytes of the arena the CPU writes in one call with inputs of zero."""
    torch_ethosu.save_library(pte, folder, self_test=False)
    # This sanitizer has the compiler report each store. count_writes.c takes its runtime's place.
    counted = "-fsanitize=thread", "-Dmemcpy=counted_copy", "-Dmemmove=counted_copy"
    native.shell("cc", *counted, "-U_FORTIFY_SOURCE", "-c", "model.c", cwd=folder)
    sources = "-I", folder, folder / "model.o", native.HERE / "c/count_writes.c"
    program = native.build(folder, *sources, flags=["-fno-sanitize=all", f"-DRUN={function}"])
    return int(re.fullmatch(r"(\d+)\n", subprocess.check_output([program], text=True))[1])
