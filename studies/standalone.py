"""ITS-MAML on CIFAR-FS, from top to bottom. Copy this one file anywhere, and run it: python standalone.py

A task has 5 classes, a few labeled images of each (the support set S; their number is the "shots"), and queries Q to
classify. MAML learns weights θ from which a few gradient steps on S give weights θ' that classify Q well. An attacker
may change each pixel of Q by up to eps, which gives the adversarial queries Q*. With CE for the cross-entropy, we

    minimize over θ:  w_clean CE(Q; θ') + w_adv CE(Q*; θ')

    ITS-MAML  --k_train 2, the default: one more shot in training than in the test
    R-MAML    --k_train 1
    AQ        --k_train 1 --w_clean 0
    MAML      --k_train 1 --w_adv 0

Paper: "Rethinking the Number of Shots in Robust Model-Agnostic Meta-Learning", https://arxiv.org/abs/2211.15180
"""

import argparse
import os
import pickle
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call, grad
from torchvision.datasets import CIFAR100

WAYS = 5  # classes in a task
QUERIES = 15  # of each class
META_BATCH = 4  # tasks in a step of the outer loop
META_LR = 0.001
INNER_LR = 0.01
INNER_STEPS = 5
INNER_STEPS_TEST = 10
EPS_TRAIN = 10 / 255
EPS_TEST = 8 / 255
DATA_ROOT = os.environ.get("ROBUST_MAML_DATA", "~/.cache/robust-maml")

# CIFAR-FS divides CIFAR-100 by class, so a test task has only classes that the model was not trained on.
VAL_CLASSES = """beaver beetle butterfly camel cattle crab crocodile flatfish lamp maple_tree motorcycle otter sea shark
    television tractor"""  # reserved for choosing settings, and unused here
TEST_CLASSES = """baby bed bicycle chimpanzee fox leopard man pickup_truck plain poppy rocket rose snail sweet_pepper
    table telephone wardrobe whale woman worm"""

Params = dict[str, Tensor]
Task = tuple[Tensor, Tensor, Tensor, Tensor]  # S, its labels, Q, its labels


def load_cifar_fs(root: str) -> tuple[Tensor, Tensor]:
    """The 64 training classes and the 20 test classes, each as uint8 of shape (class, 600, 3, 32, 32)."""
    directory = Path(root, "cifar-100-python").expanduser()
    if not directory.exists():
        CIFAR100(root, download=True)
    # These are pickles, which can run code, so use only a copy that you trust.
    *batches, meta = (pickle.loads((directory / f).read_bytes(), encoding="latin1") for f in ("train", "test", "meta"))
    images = torch.cat([torch.tensor(batch["data"]) for batch in batches]).view(-1, 3, 32, 32)
    labels = torch.tensor(batches[0]["fine_labels"] + batches[1]["fine_labels"])
    by_name = {name: images[labels == label] for label, name in enumerate(meta["fine_label_names"])}
    held_out = VAL_CLASSES.split() + TEST_CLASSES.split()
    train_split = torch.stack([by_name[name] for name in by_name if name not in held_out])
    return train_split, torch.stack([by_name[name] for name in TEST_CLASSES.split()])


def sample_task(split: Tensor, shots: int) -> Task:
    """Sample classes, then images of each. The labels 0 to 4 follow the sampling order, so θ cannot memorize them."""
    classes = torch.randperm(len(split))[:WAYS]
    examples = [split[c, torch.randperm(split.shape[1])[: shots + QUERIES]] for c in classes]
    images = torch.stack(examples) / 255  # (way, shot + query, 3, 32, 32), in [0, 1]
    support = images[:, :shots].flatten(0, 1)
    query = images[:, shots:].flatten(0, 1)
    labels = torch.arange(WAYS, device=split.device)
    return support, labels.repeat_interleave(shots), query, labels.repeat_interleave(QUERIES)


def make_network() -> nn.Module:
    """R-MAML's four convolutions and a linear head, from images (image, 3, 32, 32) to logits (image, way)."""

    def make_block(n_in: int, n_out: int, stride: int = 1) -> list[nn.Module]:
        # BatchNorm uses each batch's statistics: running statistics would leak from one task to the next.
        return [nn.Conv2d(n_in, n_out, 3, stride, 1), nn.ReLU(), nn.BatchNorm2d(n_out, track_running_stats=False)]

    layers = [*make_block(3, 16, stride=2), *make_block(16, 16), nn.MaxPool2d(2)]
    layers += [*make_block(16, 32), *make_block(32, 32), nn.MaxPool2d(2)]
    layers += [nn.Flatten(), nn.Linear(512, WAYS)]
    for layer in layers:
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight)
            nn.init.zeros_(layer.get_parameter("bias"))
    return nn.Sequential(*layers)


def adapt(model: nn.Module, params: Params, images: Tensor, labels: Tensor, steps: int) -> Params:
    """The inner loop, θ to θ'. `functional_call` runs the model with any dict of weights, so θ stays as it is."""

    def support_loss(params: Params) -> Tensor:
        return F.cross_entropy(functional_call(model, params, images), labels)

    for _ in range(steps):
        grads = grad(support_loss)(params)  # itself a function of θ, which makes the outer gradient second order
        params = {name: p - INNER_LR * grads[name] for name, p in params.items()}
    return params


@torch.no_grad()  # the result is a constant: training does not differentiate through the attack
def attack(loss: Callable, images: Tensor, noise: Tensor, eps: float, steps: int, step_size: float) -> Tensor:
    """Projected gradient descent (PGD): maximize `loss(images)`, with no pixel changing by more than eps.

    `eps` and `step_size` are pixel values such as 8 / 255, whereas `common.pgd` takes eps=8 and a fraction of eps.
    """
    low = (images - eps).clamp(min=0)
    high = (images + eps).clamp(max=1)
    adversarial = (images + eps * (2 * noise - 1)).clamp(low, high)  # `noise` is uniform in [0, 1)
    for _ in range(steps):
        # Each pixel is bounded separately, so each takes a full step, and only its gradient's sign counts.
        adversarial = (adversarial + step_size * grad(loss)(adversarial).sign()).clamp(low, high)
    return adversarial


def task_loss(model: nn.Module, task: Task, noise: Tensor, w_clean: float, w_adv: float) -> Tensor:
    """One task's objective. The inner loop never sees an attack: the outer loop makes θ robust."""
    support, support_labels, query, query_labels = task
    adapted = adapt(model, dict(model.named_parameters()), support, support_labels, INNER_STEPS)

    def query_loss(images: Tensor) -> Tensor:
        return F.cross_entropy(functional_call(model, adapted, images), query_labels)

    # One large step is cheap enough for training. It is called the fast gradient sign method (FGSM).
    adversarial = attack(query_loss, query, noise, EPS_TRAIN, steps=1, step_size=1.25 * EPS_TRAIN)
    return w_clean * query_loss(query) + w_adv * query_loss(adversarial)


@torch.no_grad()  # `grad` still works in here, but nothing is kept for an outer gradient
def compute_accuracies(model: nn.Module, task: Task, noise: Tensor) -> Tensor:
    """One task's accuracy on clean queries, and under an attack of ten steps, which is stronger than training's."""
    support, support_labels, query, query_labels = task
    adapted = adapt(model, dict(model.named_parameters()), support, support_labels, INNER_STEPS_TEST)

    def query_loss(images: Tensor) -> Tensor:
        return F.cross_entropy(functional_call(model, adapted, images), query_labels)

    adversarial = attack(query_loss, query, noise, EPS_TEST, steps=10, step_size=EPS_TEST / 4)
    predictions = torch.stack([functional_call(model, adapted, images).argmax(1) for images in (query, adversarial)])
    return (predictions == query_labels).float().mean(1)


def train_model(model: nn.Module, split: Tensor, args: argparse.Namespace) -> None:
    """The outer loop."""
    optimizer = torch.optim.Adam(model.parameters(), META_LR)
    for step in range(1, args.steps + 1):
        tasks = [sample_task(split, args.k_train) for _ in range(META_BATCH)]
        losses = [task_loss(model, task, torch.rand_like(task[2]), args.w_clean, args.w_adv) for task in tasks]
        loss = torch.stack(losses).mean()
        optimizer.zero_grad()
        loss.backward()  # through the queries, then back through each inner step to θ
        optimizer.step()
        if step % 100 == 0:
            print(f"step {step}/{args.steps}  loss {loss.item():.3f}", flush=True)


def test_model(model: nn.Module, split: Tensor, count: int) -> None:
    """The mean accuracy over 1-shot tasks, with its 95% confidence interval."""
    torch.manual_seed(0)  # so that all runs are tested on the same tasks
    torch.backends.cudnn.allow_tf32 = False  # a GPU would otherwise compute convolutions at lower precision
    tasks = (sample_task(split, shots=1) for _ in range(count))
    scores = 100 * torch.stack([compute_accuracies(model, task, torch.rand_like(task[2])) for task in tasks])
    t_quantile = torch.distributions.StudentT(count - 1.0).sample([10**6]).abs().quantile(0.95).item()  # near 1.96
    for name, values in zip(("clean", "under PGD"), scores.T, strict=True):
        print(f"accuracy {name}: {values.mean():.2f} +- {t_quantile * values.std() / count**0.5:.2f} %")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default, text in [
        ("k_train", 2, "shots in training"),
        ("w_clean", 1.0, "weight of the loss on clean queries"),
        ("w_adv", 1.0, "weight of the loss on adversarial queries"),
        ("steps", 30_000, "steps of the outer loop"),
        ("test_tasks", 4000, "tasks in the test"),
        ("seed", 0, "seed of the weights and the training tasks"),
        ("data_root", DATA_ROOT, "where CIFAR-100 is, or is downloaded to"),
        ("out", Path("weights.pt"), "where θ is saved"),
    ]:
        parser.add_argument(f"--{name}", type=type(default), default=default, help=f"{text} (default: %(default)s)")
    parser.add_argument("--eval", type=Path, help="test the θ in this file, with no training")
    args = parser.parse_args()
    if args.eval and not args.eval.is_file():
        parser.error(f"--eval must be a file of weights, and {args.eval} is not")
    if not args.eval and (args.out.exists() or not args.out.parent.is_dir()):
        parser.error(f"--out must be a new file in an existing directory, and {args.out} is not")
    if not 1 <= args.k_train <= 600 - QUERIES or args.test_tasks < 2:
        parser.error("--k_train must be from 1 to 585, and --test_tasks at least 2")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    train_split, test_split = load_cifar_fs(args.data_root)
    torch.manual_seed(args.seed)
    model = make_network().to(device)
    if args.eval:
        model.load_state_dict(torch.load(args.eval, map_location=device))
    else:
        train_model(model, train_split.to(device), args)
        torch.save(model.state_dict(), args.out)
    test_model(model, test_split.to(device), args.test_tasks)


if __name__ == "__main__":
    main()
