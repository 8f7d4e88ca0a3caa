"""The papers' steps on ordinary modules with .backward(), sharing no code with the scripts."""

import copy

import torch


def cross_entropy(logits, labels):
    return (logits.logsumexp(1) - logits[torch.arange(len(labels)), labels]).mean()


def kl(clean, adversarial):
    p, q = clean.softmax(1), adversarial.softmax(1)
    return (p * (p / q).log()).sum() / len(p)


def adapt_copy(model, images, labels, steps, get_lr):
    """`get_lr(name)` is a parameter's inner learning rate."""
    model = copy.deepcopy(model)
    for _ in range(steps):
        model.zero_grad()
        cross_entropy(model(images), labels).backward()
        for name, p in model.named_parameters():
            if p.grad is not None:
                p.data -= get_lr(name) * p.grad
    return model


def attack_pgd(loss, images, noise, eps, steps, step):
    """`eps` and `step` are in 1/255."""
    delta = (2 * noise - 1) * eps / 255
    for _ in range(steps):
        x = (images + delta).clamp(0, 1).detach().requires_grad_()
        loss(x).backward()
        delta = (x.detach() + step / 255 * x.grad.sign() - images).clamp(-eps / 255, eps / 255)
    return (images + delta).clamp(0, 1)
