"""Each transformer method for one image and one class, as its definition reads.

A function returns a number for each token. Those that read attention take the token that reads.
"""

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage

from tests.models.tiny_vits import GRID
from tests.models.vit_restated import embed, forward, gradients, head, norm


def as_map(oracle, model, image, target, **settings):
    network = model.network
    run = forward(network, embed(model, image))
    run.model, run.image, run.eye = model, image, torch.eye(len(run.features)).double()
    run.readers = [0, 1] if hasattr(network, "head_dist") else [0]
    scores = mean([oracle(run, target, reader, **settings) for reader in run.readers]).detach()
    patches = scores[network.num_prefix_tokens :].tolist()
    rows, columns = GRID
    cells = [[patches[i * columns + j] for j in range(columns)] for i in range(rows)]
    return torch.tensor(cells, dtype=torch.float64)


def mean(values):
    return sum(values) / len(values)


def unit_rows(matrix):
    return torch.stack([row / row.sum() for row in matrix])


def pairs(run, target, block):
    return list(zip(block.A, gradients(run.logits[target], block), strict=True))


def rollout(run, target, reader, start=0):
    product = run.eye
    for block in run.blocks[start:]:
        product = (mean(block.A) + run.eye) / 2 @ product
    return product[reader]


def grad_rollout(run, target, reader, discard=0.0):
    product = run.eye
    for block in run.blocks:
        weights = mean([a * g for a, g in pairs(run, target, block)]).clamp(min=0)
        smallest_kept = sorted(weights.flatten().tolist())[int(discard * weights.numel())]
        product = unit_rows(weights * (weights >= smallest_kept) + run.eye) @ product
    return product[reader]


def generic(run, target, reader):
    relevance = run.eye
    for block in run.blocks:
        weights = mean([(a * g).clamp(min=0) for a, g in pairs(run, target, block)])
        relevance = relevance + weights @ relevance
    return relevance[reader]


def attention_gradient(run, target, reader):
    return mean(gradients(run.logits[target], run.blocks[-1]))[reader].clamp(min=0)


def attention_grad_cam(run, target, reader, pooled=False):
    prefix, heads = run.model.network.num_prefix_tokens, []
    for a, g in pairs(run, target, run.blocks[-1]):
        heads.append(a[reader] * (g[reader, prefix:].mean() if pooled else g[reader]))
    return mean(heads).clamp(min=0)


def path_weight(run, target, reader, steps):
    path = []
    for step in range(steps):
        scaled = forward(run.model.network, embed(run.model, run.image, step / (steps - 1)))
        path.append(gradients(scaled.logits[target], scaled.blocks[-1]))
    return mean([mean(one_head).clamp(min=0) for one_head in zip(*path, strict=True)])[reader]


def transition(run, target, reader, start, steps):
    state = mean(run.blocks[-1].A)[reader]
    for index in range(len(run.blocks) - 2, start - 1, -1):
        state = state + state @ mean(run.blocks[index].A)
    return state * path_weight(run, target, reader, steps)


def weighted_heads(run, target, block):
    weights = [(a.T @ g).abs().mean() for a, g in pairs(run, target, block)]
    return [weight / sum(weights) * a for weight, a in zip(weights, block.A, strict=True)]


def bidirectional(run, target, reader, start, steps, by_token=False):
    relevance = run.eye
    for block in run.blocks[start:]:
        if by_token:
            projected = torch.cat(block.v, dim=1) @ block.module.attn.proj.weight.T
            projected = projected * getattr(block.module.ls1, "gamma", 1)
            lengths = [v.norm() / x.norm() for v, x in zip(projected, block.X, strict=True)]
            mixture = mean(block.A) @ torch.diag(torch.stack(lengths))
        else:
            mixture = sum(weighted_heads(run, target, block))
        relevance = relevance + mixture @ relevance
    return relevance[reader] * path_weight(run, target, reader, steps)


def inflow(run, target, reader):
    network, product = run.model.network, run.eye
    for block in run.blocks:
        average = mean(norm(network.norm, block.output))
        early = head(network, torch.stack([average, average]))[target]
        strongest = torch.stack(weighted_heads(run, target, block)).max(0).values
        attention = (mean(gradients(early, block)) * strongest).clamp(min=0)
        x, o, u, f = ((t * t).sum(1).sqrt() for t in (block.X, block.O, block.U, block.F))
        a, m = o / (x + o), f / (u + f)
        r = m / (1 - m) / (m / (1 - m)).sum()
        first, second = attention @ torch.diag(a) + torch.diag(1 - a), torch.diag(r * m + 1 - m)
        product = unit_rows(first @ second) @ product
    return product[reader]


def linear_rule(weight, x, relevance):
    shares = (x[:, None, :] * weight).clamp(min=0)
    return (relevance[:, :, None] * shares / shares.sum(2, keepdim=True)).nan_to_num().sum(1)


def product_rule(u, v, relevance):
    terms = u[:, :, None] * v
    shares = terms / terms.sum(1, keepdim=True) * relevance[:, None, :] / 2
    return shares.sum(2), shares.sum(0)


def sum_rule(u, v, relevance):
    a, b = u * relevance / (u + v), v * relevance / (u + v)
    whole = a.sum().abs() + b.sum().abs()
    return [part / part.sum() * relevance.sum() * part.sum().abs() / whole for part in (a, b)]


def head_rule(run, target):
    network = run.model.network
    weight, x = network.head.weight, norm(network.fc_norm, run.features[:1])
    if len(weight) == 1:
        weight = torch.cat([-weight, weight])
    if hasattr(network, "head_dist"):
        weight, x = torch.cat([weight, network.head_dist.weight], 1), run.features[:2].view(1, -1)
    read = linear_rule(weight[[target]], x, torch.ones(1, 1)).view(-1, network.embed_dim)
    return torch.cat([read, torch.zeros_like(run.features[len(read) :])])


def transformer_lrp(run, target, reader, start):
    relevance, product = head_rule(run, target), run.eye
    for block in reversed(run.blocks[start:]):
        attn, mlp = block.module.attn, block.module.mlp
        skip, branch = sum_rule(block.U, block.F, relevance)
        branch = linear_rule(mlp.fc2.weight, block.hidden, branch)
        weight = torch.cat([p for n, p in mlp.named_parameters() if "fc1" in n and "weight" in n])
        factors = len(weight) // branch.shape[1]
        branch = linear_rule(weight, block.normed_again, branch.repeat(1, factors) / factors)
        skip, branch = sum_rule(block.X, block.O, skip + branch)
        by_head = linear_rule(attn.proj.weight, block.mixed, branch).split(attn.head_dim, dim=1)
        queries, keys, values, weighted = [], [], [], []
        for h, (a, g) in enumerate(pairs(run, target, block)):
            of_attention, of_values = product_rule(a, block.v[h], by_head[h])
            of_queries, of_keys = product_rule(block.q[h], block.k[h].T, of_attention)
            queries.append(of_queries)
            keys.append(of_keys.T)
            values.append(of_values)
            weighted.append((g * of_attention).clamp(min=0))
        of_qkv = torch.cat(queries + keys + values, dim=1)
        relevance = skip + linear_rule(attn.qkv.weight, block.normed, of_qkv)
        product = product @ (run.eye + mean(weighted))
    return product[reader]


def libra_terms(run, target):
    """Return a score of each token for each block, and last for all the biases."""
    run = forward(run.model.network, run.blocks[0].X, libra=True)
    terms = []
    for factor, place in [(block.X, block.X) for block in run.blocks] + run.biased:
        (gradient,) = torch.autograd.grad(run.logits[target], place, retain_graph=True)
        terms.append((factor * gradient).sum(1))
    return [*terms[: len(run.blocks)], sum(terms[len(run.blocks) :])]


def libra(run, target, reader):
    return sum(libra_terms(run, target))


def fused_libra(run, target, reader, smoothing=0.5, power=0.5):
    prefix = run.model.network.num_prefix_tokens
    maps = [term[prefix:].detach().view(GRID).numpy() for term in libra_terms(run, target)]
    sizes = [np.abs(one).mean() for one in maps]
    total = sum(one * np.mean(sizes) / size for one, size in zip(maps, sizes, strict=True))
    around = ndimage.convolve(total, np.outer([1, 2, 1], [1, 2, 1]) / 16, mode="mirror")
    smooth = torch.tensor((1 - smoothing) * total + smoothing * around).flatten()
    rolled = mean([grad_rollout(run, target, one) for one in run.readers])
    return F.pad(smooth, (prefix, 0)) * rolled**power


@torch.no_grad()
def tis(run, target, reader, keep, cluster=lambda channels: channels, centred=True):
    network, tokens = run.model.network, run.blocks[0].X
    prefix = list(range(network.num_prefix_tokens))
    channels = torch.stack([c for block in run.blocks for c in block.output[len(prefix) :].T])
    seen = [[] for _ in range(len(tokens) + 1)]  # The last is for every mask.
    for centre in cluster(channels).tolist():
        ranked = sorted(range(len(centre)), key=centre.__getitem__)
        mask = sorted(len(prefix) + patch for patch in ranked[-keep:])
        probability = forward(network, tokens[prefix + mask]).logits.softmax(0)[target]
        for token in [*mask, -1]:
            seen[token].append(float(probability))
    floor = mean(seen[-1]) if centred else 0
    scores = [mean(found) - floor if found else 0 for found in seen[:-1]]
    return torch.tensor(scores, dtype=torch.float64)
