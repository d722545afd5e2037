"""A ViT's forward pass for one image, restated from its weights with a loop over heads."""

from types import SimpleNamespace

import torch
from timm import layers


def embed(model, image, scale=1.0):
    network = model.network
    inputs = scale * (image[None] - model.mean) / model.std
    return network.norm_pre(network._pos_embed(network.patch_embed(inputs)))[0]


def linear(layer, x):
    return x @ layer.weight.T + (0 if layer.bias is None else layer.bias)


def norm(layer, x, libra=False):
    if isinstance(layer, torch.nn.Identity):
        return x
    if not isinstance(layer, layers.RmsNorm):
        x = x - x.mean(-1, keepdim=True)
    spread = torch.sqrt((x * x).mean(-1, keepdim=True) + layer.eps)
    return x / (spread.detach() if libra else spread) * layer.weight + getattr(layer, "bias", 0)


def gate(layer, x):
    if isinstance(layer, torch.nn.SiLU):
        return torch.sigmoid(x)
    if type(layer).__name__ == "QuickGELU":
        return torch.sigmoid(1.702 * x)
    return (1 + torch.erf(x / 2**0.5)) / 2


def head(network, tokens, libra=False):
    if network.global_pool == "avg":
        pooled = tokens[network.num_prefix_tokens :].mean(0)
    else:
        pooled = tokens[0]
    logits = linear(network.head, norm(network.fc_norm, pooled, libra))
    if hasattr(network, "head_dist"):
        logits = (logits + linear(network.head_dist, tokens[1])) / 2
    return torch.cat([-logits, logits]) / 2 if len(logits) == 1 else logits


def forward(network, tokens, libra=False):
    """Return every intermediate value. ``biased`` pairs each bias with the sum that it joins."""
    run = SimpleNamespace(blocks=[], biased=[])

    def apply(layer, x):
        y = linear(layer, x) if isinstance(layer, torch.nn.Linear) else norm(layer, x, libra)
        if getattr(layer, "bias", None) is not None:
            run.biased.append((layer.bias, y))
        return y

    def activate(layer, x):
        return x * (gate(layer, x).detach() if libra else gate(layer, x))

    x = tokens.detach().requires_grad_()
    for block in network.blocks:
        attn, mlp = block.attn, block.mlp
        b = SimpleNamespace(module=block, X=x, q=[], k=[], v=[], A=[])
        b.normed = apply(block.norm1, x)
        qkv = apply(attn.qkv, b.normed).split(attn.head_dim, dim=1)
        for h in range(attn.num_heads):
            b.q.append(norm(attn.q_norm, qkv[h]))
            b.k.append(norm(attn.k_norm, qkv[attn.num_heads + h]))
            b.v.append(qkv[2 * attn.num_heads + h])
            attention = (b.q[h] @ b.k[h].T / attn.head_dim**0.5).softmax(1)
            b.A.append(attention.detach() if libra else attention)
        b.mixed = torch.cat([a @ v for a, v in zip(b.A, b.v, strict=True)], dim=1)
        b.O = apply(attn.proj, b.mixed) * getattr(block.ls1, "gamma", 1)
        b.U = x + b.O
        b.normed_again = apply(block.norm2, b.U)
        if isinstance(mlp, layers.SwiGLU):
            gated = activate(mlp.act, apply(mlp.fc1_g, b.normed_again))
            hidden = gated * apply(mlp.fc1_x, b.normed_again)
        elif isinstance(mlp, layers.GluMlp):
            first, second = apply(mlp.fc1, b.normed_again).chunk(2, dim=1)
            hidden = activate(mlp.act, first) * second
        else:
            hidden = activate(mlp.act, apply(mlp.fc1, b.normed_again))
        if libra and not isinstance(mlp, layers.Mlp):
            hidden.register_hook(lambda gradient: gradient / 2)
        b.hidden = apply(mlp.norm, hidden)
        b.F = apply(mlp.fc2, b.hidden) * getattr(block.ls2, "gamma", 1)
        x = b.output = b.U + b.F
        run.blocks.append(b)
    run.features = apply(network.norm, x)
    run.logits = head(network, run.features, libra)
    return run


def gradients(score, block):
    """Return the gradient for each head's attention."""
    return torch.autograd.grad(score, block.A, retain_graph=True)
