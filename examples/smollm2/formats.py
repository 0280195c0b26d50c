"""Stores a model's matrices in fewer bits. This is ordinary torch: hlow knows none of these formats."""

import torch

FORMATS = ["f32", "bf16", "int8", "int4"]
GROUP = 32  # neighbours in a row, which share a scale


def quantised(weight, bits):
    """Signed codes [outputs, groups, GROUP], and f16 scales [outputs, groups, 1] to multiply them by."""
    groups, lowest = weight.reshape(len(weight), -1, GROUP), -(2 ** (bits - 1))
    # The largest number of each group gets the lowest code, whichever its sign, so that no code is wasted.
    scales = (groups.gather(-1, groups.abs().argmax(-1, keepdim=True)) / lowest).half()
    return (groups / scales).nan_to_num().round().clamp(lowest, -lowest - 1).to(torch.int8), scales


class Matrix(torch.nn.Module):
    """A linear layer's weight, [outputs, inputs], or an embedding's table."""

    def __init__(self, weight, form):
        super().__init__()
        if form in ("f32", "bf16"):
            codes, scales = weight.to(torch.float32 if form == "f32" else torch.bfloat16), None
        else:
            codes, scales = quantised(weight, bits=8 if form == "int8" else 4)
        if form == "int4":  # torch has no 4-bit arithmetic, so each byte holds two codes, both raised by 8.
            low, high = (codes + 8).to(torch.uint8).chunk(2, -1)
            codes = low | high << 4
        self.register_buffer("codes", codes)
        self.register_buffer("scales", scales)

    def rows(self, which):
        """As f32. hlow computes each element where it is read, so the library holds only codes and scales."""
        codes = self.codes[which]
        if self.scales is None:
            return codes.float()
        if codes.dtype == torch.uint8:
            codes = torch.cat([codes & 15, codes >> 4], -1).to(torch.int8) - 8
        return (codes.float() * self.scales[which].float()).flatten(-2)


class Linear(Matrix):
    def forward(self, x):
        return torch.nn.functional.linear(x, self.rows(...))


class Embedding(Matrix):
    forward = Matrix.rows


def store_as(model, form):
    """Replaces the layers, which have no bias. hlow finds that tied matrices are equal, and keeps one."""
    for name, layer in list(model.named_modules()):
        if kind := {torch.nn.Linear: Linear, torch.nn.Embedding: Embedding}.get(type(layer)):
            model.set_submodule(name, kind(layer.weight.detach(), form))
    return model
