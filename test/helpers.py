"""What most tests need to write a model in one line."""

import torch

U55, U85 = "ethos-u55-128", "ethos-u85-256"
TARGETS = (U55, U85)


class Fn(torch.nn.Module):
    """Computes ``fn(*inputs)``, or ``fn(self, *inputs)`` if keywords give it modules or buffers."""

    def __init__(self, fn, **parts):
        super().__init__()
        self.fn, self.has_parts = fn, bool(parts)
        for name, part in parts.items():
            if isinstance(part, torch.nn.Module | torch.nn.Parameter):
                setattr(self, name, part)
            else:
                self.register_buffer(name, part)
        self.eval()

    def forward(self, *inputs):
        return self.fn(self, *inputs) if self.has_parts else self.fn(*inputs)
