"""Transformers. Only minilm_l6 is trained; the others are seeded."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_ethosu.scripts.benchmark.models.workload import (
    Activation,
    Inputs,
    Workload,
    photos,
    register,
    seeded,
)


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        for projection in (self.query, self.key):  # logits of std ~1.5, not uniform attention
            nn.init.normal_(projection.weight, std=1.2 / math.sqrt(width))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (
            projection(x).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for projection in (self.query, self.key, self.value)
        )
        return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def feed_forward(width: int, hidden: int, act: Activation) -> nn.Sequential:
    """Pre-norm two-layer perceptron."""
    norm = nn.LayerNorm(width)
    return nn.Sequential(norm, nn.Linear(width, hidden), act(), nn.Linear(hidden, width))


class EncoderBlock(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int, act: Activation = nn.GELU) -> None:
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(width), SelfAttention(width, heads))
        self.mlp = feed_forward(width, hidden, act)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attend(x)
        return x + self.mlp(x)


class VisionTransformer(nn.Module):
    def __init__(self, width: int = 192, depth: int = 12, heads: int = 3) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, 16, stride=16)
        self.class_token = nn.Parameter(0.2 * torch.randn(1, 1, width))
        self.positions = nn.Parameter(0.2 * torch.randn(1, 197, width))
        self.blocks = nn.Sequential(*(EncoderBlock(width, heads, 4 * width) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 1000)

    def forward(self, x: Tensor) -> Tensor:
        tokens = torch.cat([self.class_token, self.patches(x).flatten(2).transpose(1, 2)], dim=1)
        return self.head(self.norm(self.blocks(tokens + self.positions))[:, 0])


@register
def deit_tiny() -> Workload:
    """DeiT-tiny/16 architecture, 224x224, all 12 layers."""
    return seeded(VisionTransformer(), *photos(224))


SENTENCES = (
    "Turn off the kitchen lights.",
    "What will the weather be like in Cambridge tomorrow morning?",
    "Set a timer for twelve minutes.",
    "The washing machine makes a loud rattling noise whenever it starts the final spin cycle.",
    "Play some quiet piano music in the bedroom.",
    "My train was cancelled, so I will be about forty minutes late for the meeting.",
    "How many steps did I walk yesterday?",
    "Call my sister.",
    "Rivers carry sediment from the mountains and deposit it on the plains, where over "
    "thousands of years it builds deep and fertile soil that farmers depend on.",
    "The battery is running low and should be charged soon.",
    "Remind me to buy eggs, flour and two litres of milk on the way home.",
    "Is the front door locked?",
    "Shares fell sharply after the company warned that profits would miss forecasts.",
    "A small brown dog is chasing a ball across the park.",
    "Raise the thermostat by two degrees.",
    "She has had a headache and a mild fever since Tuesday.",
    "Switch the lamp in the hallway on.",
    "Will it rain this weekend?",
    "Wake me up at half past six.",
    "The pump in the basement has been vibrating more than usual since it was serviced.",
    "Two children are building a sandcastle on the beach while their parents read.",
    "Send a message to Tom saying that dinner is ready.",
    "The central bank left interest rates unchanged, saying that inflation was falling more "
    "slowly than it had expected at the start of the year.",
    "Where did I park the car?",
)


class SentenceEncoder(nn.Module):
    """Encoder plus the masked mean pooling and L2 normalisation of sentence-transformers."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        tokens = self.encoder(input_ids=input_ids, attention_mask=attention_mask)[0]
        weights = attention_mask[..., None].float()
        return F.normalize((tokens * weights).sum(1) / weights.sum(1), dim=-1)


@register
def minilm_l6() -> Workload:
    """Pretrained all-MiniLM-L6-v2 as transformers builds it, padded to 32 tokens."""
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    batch = AutoTokenizer.from_pretrained(name)(
        list(SENTENCES), padding="max_length", truncation=True, max_length=32, return_tensors="pt"
    )
    rows: list[Inputs] = [
        (ids[None].clone(), mask[None].clone())
        for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)
    ]
    module = SentenceEncoder(AutoModel.from_pretrained(name, add_pooling_layer=False))
    return Workload(module.eval(), rows[0], rows[:16], rows[16:])


class RmsNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width).uniform_(0.6, 1.4))

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5) * self.weight


class DecoderLayer(nn.Module):
    keys: Tensor
    values: Tensor

    def __init__(self, width: int, heads: int, context: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = RmsNorm(width), RmsNorm(width)
        self.query, self.key, self.value, self.out = (
            nn.Linear(width, width, bias=False) for _ in range(4)
        )
        for projection in (self.query, self.key):
            nn.init.normal_(projection.weight, std=1.2 / math.sqrt(width))
        self.gate, self.up = (nn.Linear(width, 3 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(3 * width, width, bias=False)
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(1, heads, context, width // heads))

    def forward(
        self, x: Tensor, position: Tensor, cos: Tensor, sin: Tensor, mask: Tensor
    ) -> Tensor:
        def rotate(t: Tensor) -> Tensor:
            low, high = t.chunk(2, dim=-1)
            return t * cos + torch.cat([-high, low], dim=-1) * sin

        normed = self.attention_norm(x)
        q, k, v = (
            projection(normed).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for projection in (self.query, self.key, self.value)
        )
        self.keys.index_copy_(2, position, rotate(k))
        self.values.index_copy_(2, position, v)
        mixed = F.scaled_dot_product_attention(rotate(q), self.keys, self.values, attn_mask=mask)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class LlamaStep(nn.Module):
    """(token [1, 1], position [1]) -> logits. Position 0 starts a new sequence."""

    cos: Tensor
    sin: Tensor
    causal: Tensor

    def __init__(self, width: int = 128, heads: int = 4, depth: int = 2, context: int = 64) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, width)
        self.layers = nn.ModuleList(DecoderLayer(width, heads, context) for _ in range(depth))
        self.norm = RmsNorm(width)
        self.head = nn.Linear(width, 256, bias=False)
        size = width // heads
        rates = 10_000 ** (-torch.arange(0, size, 2) / size)
        angles = torch.outer(torch.arange(context).float(), rates).repeat(1, 2)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())
        self.register_buffer("causal", torch.ones(context, context, dtype=torch.bool).tril())

    def forward(self, token: Tensor, position: Tensor) -> Tensor:
        x = self.embed(token)
        cos, sin, mask = self.cos[position], self.sin[position], self.causal[position]
        for layer in self.layers:
            x = layer(x, position, cos, sin, mask)
        return self.head(self.norm(x))


@register
def llama_step() -> Workload:
    """Byte-level two-layer Llama decode step: RMSNorm, RoPE, SwiGLU, KV cache in buffers."""

    def steps(text: str) -> list[Inputs]:
        return [(torch.tensor([[b]]), torch.tensor([i])) for i, b in enumerate(text.encode()[:64])]

    return seeded(LlamaStep(), steps(SENTENCES[8]), steps(SENTENCES[22]))
