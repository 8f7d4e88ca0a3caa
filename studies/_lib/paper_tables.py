"""The papers' results tables: each cell's published value, and the command that reproduces it.

"its" tables are from "Rethinking the Number of Shots in Robust Model-Agnostic Meta-Learning", and "troba" tables
from "Few-shot Transferable Robust Representation Learning via Bilevel Attacks". Rows of methods that this project
does not have (RoCL, ACL, BYORL) are omitted. A table whose name has a hyphen has no published values.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from studies._lib.scripts import DISPLAY_NAMES


class Job(NamedTuple):
    name: str  # of its output, in the results directory
    command: str  # a module and its flags; {results} is replaced by that directory
    dependencies: tuple["Job", ...] = ()
    cheap_flags: str = ""  # what `reproduce --cheap` adds; for a training job, this overrides CHEAP_FLAGS

    @property
    def directory(self) -> str:
        return f"{{results}}/{self.name}"


class Cell(NamedTuple):
    row: str
    column: str
    paper: float | None
    job: Job
    selector: dict[str, Any]  # selects a row of the job's results
    field: str = "accuracy"


def make_muon_flags(steps: int, tasks: int) -> str:
    """Muon's learning rate decays to zero, so only the last weights are validated."""
    return f"--optimizer muon --steps {steps} --val_every {steps} --val_tasks 50 --test_tasks {tasks}"


# What `reproduce --cheap` adds to a training, by the prefix of its name. The lengths suit conv4 on a CPU.
CHEAP_FLAGS = {
    "omniglot": "--steps 5000",  # the default Adam is fast enough here
    "cifarfs": make_muon_flags(1500, 500),
    "miniimagenet": make_muon_flags(1500, 400),
}
TABLE_BY_DATASET = {"miniimagenet": "its2", "cifarfs": "its3", "omniglot": "its4"}
ATTACKS = ("clean", "fgsm", "pgd", "cw")


def insert_worst(published: list[Any]) -> list[tuple[str, Any]]:
    """A paper's four values by attack, with an empty `worst` after the clean one."""
    clean, *attacked = zip(ATTACKS, published, strict=True)
    return [clean, ("worst", None), *attacked]


def parse_values(text: str) -> Iterator[tuple[str, list[float]]]:
    """Parse lines such as "label: 1.0 2.0"."""
    for line in text.strip().splitlines():
        label, values = line.split(":")
        yield label.strip(), [float(value) for value in values.split()]


# ---------------------------------------------------------------------------------------------- ITS-MAML


def make_family_job(dataset: str, backbone: str, method: str, shots: int) -> Job:
    # At 84 px a 5-shot test is slow, so it is a separate job.
    tests_both = dataset == "cifarfs" or (dataset == "omniglot" and shots > 1)
    test = "5" if shots == 5 else "1 5" if tests_both else "1"
    name = f"{dataset}-{method}-k{shots}" if backbone == "conv4" else f"{dataset}-{method}-k{shots}-{backbone}"
    return Job(name, f"{method} --dataset {dataset} --backbone {backbone} --k_train {shots} --k_test {test}")


def make_comparison_cells(dataset: str, backbone: str, text: str) -> Iterator[Cell]:
    """Tables 2 to 4. The paper trained its 5-shot baselines with 5 shots, so they get separate rows."""
    for label, values in parse_values(text):
        method = label.split()[0]
        shots = int(label.split()[1])
        blocks: list[tuple[int, int, Any]] = [(shots, 1, values[:4]), (shots, 5, values[4:])]
        if shots == 1:
            blocks[1:] = [(1, 5, [None] * 4), (5, 5, values[4:])]
        for k_train, k_test, published in blocks:
            job = make_family_job(dataset, backbone, method, k_train)
            row = f"{DISPLAY_NAMES[method]}, {backbone}, K={k_train}"
            if not job.command.endswith("5") and k_test == 5:
                job = Job(f"{job.name}-5shot", f"{method} --eval {job.directory}/best.pt --k_test 5", (job,))
            for attack, paper in insert_worst(published):
                if published[0] or dataset == "cifarfs":
                    yield Cell(row, f"{k_test}-shot {attack}", paper, job, {"k_test": k_test, "attack": attack})


def make_seed_cells() -> Iterator[Cell]:
    """Table 3 at 1 shot with three seeds, and the control of Figure 1(b): MAML with ITS-MAML's training shots."""
    shots_by_method = {"maml": (1, 2, 6), "adml": (1,), "aq": (1,), "rmaml": (1,), "its_maml": (2, 6)}
    for seed, method in itertools.product(range(3), shots_by_method):
        for shots in shots_by_method[method]:
            command = f"{method} --dataset cifarfs --k_train {shots} --seed {seed}"
            job = Job(f"cifarfs-{method}-k{shots}-seed{seed}", command, cheap_flags=make_muon_flags(2500, 1000))
            for attack in ("clean", "worst"):
                yield Cell(
                    f"{DISPLAY_NAMES[method]}, K={shots}", f"seed {seed} {attack}", None, job, {"attack": attack}
                )


def make_ratio_cells() -> Iterator[Cell]:
    """Figure 4 on CIFAR-FS: the ratio of the learning rates of two Adams, at first order as in R-MAML's code."""
    cheap = "--steps 5000 --val_every 1000 --val_tasks 50 --test_tasks 500"
    for (name, shots), ratio in itertools.product([("R-MAML", 1), ("ITS-MAML", 2)], (0.2, 1, 5)):
        command = f"studies.two_optimizers --dataset cifarfs --first_order --k_train {shots} --w_adv {ratio}"
        job = Job(f"cifarfs-two_optimizers-k{shots}-w_adv{ratio}", command, cheap_flags=cheap)
        for attack in ("clean", "worst", "pgd"):
            yield Cell(f"{name}, 1:{ratio}", attack, None, job, {"attack": attack})


def make_dimension_cells(estimator: str, text: str) -> Iterator[Cell]:
    """Tables 1 and 5."""
    for label, values in parse_values(text):
        method, features = label.split()
        for shots, paper in enumerate(values, 1):
            run = make_family_job("miniimagenet", "conv4", method, shots)
            job = Job(f"{run.name}-dimension", f"studies.intrinsic_dimension {run.directory}", (run,))
            yield Cell(f"{DISPLAY_NAMES[method]}, {features}", f"K={shots}", paper, job, {}, f"{estimator} {features}")


def make_protonet_cells(text: str) -> Iterator[Cell]:
    """Table 6."""
    for (row, values), flags in zip(parse_values(text), ("--w_adv 0", "--k_train 1", "--k_train 2"), strict=True):
        job = Job(f"miniimagenet-{row.lower()}", f"studies.protonet --dataset miniimagenet {flags}")
        yield from (Cell(row, a, paper, job, {"attack": a}) for a, paper in insert_worst(values))


def make_corruption_cells(text: str) -> Iterator[Cell]:
    """Table 7."""
    commands = ("maml --backbone resnet18", "studies.corruptions_train", "studies.corruptions_train --k_train 2")
    for (row, values), command in zip(parse_values(text), commands, strict=True):
        cheap = f"--dataset cifarfs --backbone conv4 {CHEAP_FLAGS['cifarfs']}"
        run = Job(f"noise-{row.lower()}", f"{command} --dataset miniimagenet --attacks", cheap_flags=cheap)
        job = Job(f"{run.name}-corruptions", f"studies.corruptions {run.directory} --tasks 2000", (run,), "--tasks 500")
        for name, paper in zip(("clean", "impulse_noise", "motion_blur", "snow"), values, strict=True):
            yield Cell(row, name, paper, job, {}, name)


# ---------------------------------------------------------------------------------------------- TROBA

TROBA_PROTOCOL = (  # turns a MAML-family script into one of TROBA's baselines
    "--backbone resnet12 --image_size 32 --k_train 5 --k_test 5 --steps 15000 --eps_train 8 --attack_steps_train 7 "
    "--eps_test 8 --attacks pgd cw --attack_steps_test 20 --step_size_test 0.1 0.25 --test_tasks 400"
)
# Every method takes TROBA's one inner step. docs/troba.md has the validation runs for inner_lr and the crop.
CHEAP_TROBA_PROTOCOL = (
    f"{make_muon_flags(2500, 400)} --backbone conv4_64 --n_query 5 --inner_steps 1 --inner_steps_test 1 --inner_lr 0.1 "
    "--step_size_test 0.25"
)
UNSEEN_DOMAINS = "tieredimagenet cub flowers cars"


def make_five_shot_job(dataset: str, label: str) -> Job:
    """`label` is a method, then the flags that distinguish it."""
    method, *flags = label.split()
    name = "-".join([dataset, "5shot", method, *(flag.lstrip("-") for flag in flags)])
    protocol = TROBA_PROTOCOL
    cheap = CHEAP_TROBA_PROTOCOL
    if method == "troba":  # the paper's values, where the script's defaults differ
        protocol = "--optimizer sgd --crop 0.08"
        cheap += " --crop 0.5"
        if "--meta_learner" not in flags:
            protocol += f" --inner_lr {0.001 if dataset == 'miniimagenet' else 0.005}"
    command = " ".join([method, "--dataset", dataset, protocol, *flags])
    return Job(name, command, cheap_flags=" ".join([cheap, *flags]))  # the row's flags take precedence


def make_domain_cells(dataset: str, label: str, domain: str, paper: Sequence[float | None]) -> Iterator[Cell]:
    """Clean, worst and PGD accuracy in one domain. Each domain is a job, so a missing dataset blocks no other."""
    job = make_five_shot_job(dataset, label)
    method, _, flags = label.partition(" ")
    selector = {}
    if domain != dataset:
        job = Job(f"{job.name}-on-{domain}", f"{method} --eval {job.directory}/best.pt --test_dataset {domain}", (job,))
        selector = {"dataset": domain}
    row = f"{DISPLAY_NAMES[method]} {flags}".strip() + f", from {dataset}"
    for attack, value in [("clean", paper[0]), ("worst", None), ("pgd", paper[1])]:
        yield Cell(row, f"{domain} {attack}", value, job, selector | {"attack": attack})


def make_transfer_cells(dataset: str, domains: str, text: str) -> Iterator[Cell]:
    """Each line of `text` has the clean and the PGD accuracy in each of `domains`."""
    for label, values in parse_values(text):
        for domain, paper in zip(domains.split(), itertools.batched(values, 2), strict=True):
            yield from make_domain_cells(dataset, label, domain, paper)


def make_ablation_cells() -> Iterator[Cell]:
    """The ablations of Tables 3 to 5, with Table 1's TROBA as their one baseline. The paper has two others."""
    labels = ("troba", "troba --image_only", "troba --adv_loss ce", "troba --train_attack class")
    for label, domain in itertools.product(labels, ("cifarfs", "miniimagenet", "cub", "flowers", "cars")):
        yield from make_domain_cells("cifarfs", label, domain, (None, None))


def make_fine_tuning_job(dataset: str, label: str = "troba --meta_learner fomaml --attack_steps_train 3") -> Job:
    run = make_five_shot_job("cifarfs", f"{label} --backbone resnet18")
    source = f"data/{dataset}"
    command = f"studies.finetune {run.directory} --dataset {dataset if dataset == 'cifar100' else source}"
    return Job(f"{run.name}-finetuned-{dataset}", command, (run,))


def make_fine_tuning_cells(text: str) -> Iterator[Cell]:
    """Tables 2 and 10. Datasets other than CIFAR-100 are read from data/NAME/{train,test}/CLASS."""
    for dataset, values in parse_values(text):
        for name, paper in zip(("clean", "PGD-20, eps/10", "AutoAttack"), values, strict=True):
            yield Cell(f"TROBA on {dataset}", name, paper, make_fine_tuning_job(dataset), {}, name)


def make_control_cells() -> Iterator[Cell]:
    """A control that Table 2 lacks: the same fine-tuning of Table 1's encoder, and of random weights."""
    run = make_five_shot_job("cifarfs", "troba")
    cheap = "--epochs 6 --autoattack_images 500"
    for start, flag in [("encoder", ""), ("scratch", "--scratch")]:
        job = Job(f"cifarfs-finetuned-{start}", f"studies.finetune {run.directory} {flag}", (run,), cheap)
        for name in ("clean", "PGD-20, eps/10", "AutoAttack"):
            yield Cell(f"control: from {start}, on cifar100", name, None, job, {}, name)


def make_corrupted_cifar10_cells() -> Iterator[Cell]:
    """Table 11. It is not comparable: studies.corruptions has ImageNet-C's constants, and not CIFAR-10-C's."""
    for row, run, paper in [
        ("AQ", make_fine_tuning_job("cifar10", "aq"), 66.16),
        ("TROBA", make_fine_tuning_job("cifar10"), 67.9),
    ]:
        job = Job(f"{run.name}-corruptions", f"studies.corruptions {run.directory}", (run,))
        yield Cell(row, "corrupted cifar10", paper, job, {}, "mean of corruptions")


def make_obfuscation_cells(label: str, text: str) -> Iterator[Cell]:
    """Table 12's PGD columns. The paper's eps of 300 is the unbounded attack, which takes larger steps."""
    run = make_five_shot_job("cifarfs", label)
    checks: list[dict[str, Any]] = [{"steps": 20, "step / eps": 0.1}, {"steps": 40}, {"check": "unbounded"}]
    for (row, values), selector in zip(parse_values(text), checks, strict=True):
        for domain, paper in zip(("cifarfs", "miniimagenet", "tieredimagenet", "cub", "cars"), values, strict=True):
            command = f"studies.attack_checks {run.directory} --test_dataset {domain} --tasks 400"
            yield Cell(row, domain, paper, Job(f"{run.name}-checks-{domain}", command, (run,)), selector, run.name)


# fmt: off
TABLES: dict[str, list[Cell]] = {
    "its1": [*make_dimension_cells("PCA", """
        maml clean:   80 103 139 151 157 160 179
        rmaml clean:  22  41  59  60  71  86  89
        rmaml noise:   4   7   7   8   8   9  10""")],
    "its2": [*make_comparison_cells("miniimagenet", "conv4", """
        maml 1:      45.00  3.71  0.60  0.24   58.64  7.36  1.72  2.14
        adml 1:      37.77 29.96 27.15 26.79   56.02 41.96 35.90 35.66
        aq 1:        34.69 30.53 28.08 26.20   52.66 42.82 37.21 37.84
        rmaml 1:     37.16 29.95 27.87 26.13   55.85 42.63 36.30 34.93
        its_maml 2:  41.68 31.74 28.12 27.84   53.37 43.68 37.38 38.22
        its_maml 6:  43.82 30.60 26.71 26.34   57.03 42.81 35.84 35.40"""),
    *make_comparison_cells("miniimagenet", "resnet12", """
        maml 1:      53.27  8.00  3.00  2.46   70.18 19.22  7.18 10.28
        adml 1:      51.32 33.53 31.30 29.96   66.08 45.30 42.10 44.73
        aq 1:        49.36 33.91 32.40 33.06   64.85 47.82 45.46 45.98
        rmaml 1:     50.71 33.08 31.14 30.28   67.84 47.11 44.79 45.77
        its_maml 2:  52.78 34.26 32.57 33.18   67.07 47.84 45.12 46.20
        its_maml 6:  53.00 33.14 30.88 30.50   68.72 46.96 43.73 45.08""")],
    "its3": [*make_comparison_cells("cifarfs", "conv4", """
        maml 1:      49.93  9.57  0.15  0.08   65.63 18.18  0.70  1.22
        adml 1:      40.41 36.67 26.05 25.79   56.52 49.63 32.08 32.86
        aq 1:        32.08 30.69 26.49 23.08   51.40 48.19 35.08 33.90
        rmaml 1:     39.14 35.79 26.51 25.77   56.09 50.78 32.67 34.38
        its_maml 2:  42.55 38.52 26.96 27.60   53.91 51.46 36.47 37.21
        its_maml 6:  43.12 38.38 25.37 26.24   57.12 51.07 33.62 34.05""")],
    "its4": [*make_comparison_cells("omniglot", "conv4", """
        maml 1:      93.02 65.20 22.72 26.64   97.78 91.75 60.25 54.39
        adml 1:      90.58 89.84 78.27 77.19   97.46 96.53 91.06 91.50
        aq 1:        90.09 88.72 81.69 80.92   97.02 96.44 91.25 90.11
        rmaml 1:     89.60 87.65 77.44 77.57   97.12 96.09 90.28 89.72
        its_maml 2:  93.56 91.43 85.45 83.68   97.02 96.80 91.87 91.46
        its_maml 6:  94.23 86.89 79.90 77.34   98.19 96.19 90.77 88.52""")],
    "its5": [*make_dimension_cells("TwoNN", """
        maml clean:   37.6 40.1 42.9 43.7 45.3 45.7 46.4
        rmaml clean:  21.6 24.1 26.1 26.3 27.4 27.5 28.7
        rmaml noise:   4.4  6.1  5.4  5.6  6.2  6.4  5.8""")],
    "its6": [*make_protonet_cells("""
        ProtoNet:      45.94  4.67  3.28  3.65
        R-ProtoNet:    41.44 25.77 24.11 23.92
        ITS-ProtoNet:  44.00 26.41 24.60 25.07""")],
    "its7": [*make_corruption_cells("""
        MAML:      52.25 25.40 29.91 39.76
        R-MAML:    49.58 37.91 39.00 45.89
        ITS-MAML:  51.36 41.64 39.76 47.76""")],
    "its-seeds": [*make_seed_cells()],
    "its-ratios": [*make_ratio_cells()],
    "troba1": [*make_transfer_cells("cifarfs", f"miniimagenet {UNSEEN_DOMAINS}", """
        maml:   44.85  6.21   61.19  2.48   48.41  3.46   67.76  5.73   43.94  5.31
        adml:   28.66  6.53   40.06 11.36   31.18  5.21   39.36 11.26   27.43  3.18
        aq:     33.09  3.32   37.41  5.05   38.37  4.10   60.14 11.03   36.83  4.47
        rmaml:  28.05  6.65   29.54  9.30   30.24  5.67   42.91 10.79   31.72  5.56
        troba:  45.82 24.12   51.46 30.06   48.56 25.23   66.49 42.16   38.29 19.43""")],
    "troba2": [*make_fine_tuning_cells("""
        cifar10:   74.26 49.38 44.31
        stl10:     53.46 32.65 28.96
        cifar100:  50.23 27.05 21.96"""), *make_control_cells()],
    # The paper heads the third pair "Flower", but its Tables 5 and 9 give the same values for tieredImageNet.
    "troba3": [*make_transfer_cells("cifarfs", "cifarfs miniimagenet tieredimagenet cars", """
        troba --attack_steps_train 3 --image_only:  63.10 36.98   39.54 15.08   51.57 25.05   38.99 14.36
        troba --attack_steps_train 3:               65.82 41.39   44.64 15.75   53.25 28.05   40.08 16.88""")],
    "troba4": [*make_transfer_cells("cifarfs", f"miniimagenet {UNSEEN_DOMAINS}", """
        troba --backbone resnet18 --adv_loss ce:  33.78  7.99  38.35 12.95  37.00 10.08  42.28 22.19  30.93  9.59
        troba --backbone resnet18:                33.57 16.26  39.26 21.82  39.90 18.62  48.70 36.92  34.69 17.67""")],
    "troba5": [*make_transfer_cells("cifarfs", "cifarfs miniimagenet tieredimagenet flowers cub", """
        troba --attack_steps_train 3 --train_attack class: 66.69 40.48 42.15 17.13 53.91 27.41 69.66 38.83 50.01 21.2
        troba --attack_steps_train 3:                      65.82 41.39 44.64 15.75 53.25 28.05 70.08 41.52 50.78 22.44
        """)],
    "troba6": [*make_transfer_cells("miniimagenet", f"cifarfs {UNSEEN_DOMAINS}", """
        maml:   66.75 12.97   65.33 13.10   52.82  4.46   71.01  4.86   43.66  2.77
        adml:   41.14 13.36   41.05 13.26   32.82  4.59   43.07  9.65   24.85  5.48
        aq:     61.97 30.73   47.61 14.21   45.64 13.19   65.40 25.01   37.29  8.85
        rmaml:  37.94 10.59   30.49  8.24   27.30  6.26   42.52 13.08   37.76  5.43
        troba:  65.45 36.51   59.64 29.73   53.70 20.64   69.84 36.49   42.25 14.42""")],
    # The paper copies its R-MAML rows from R-MAML's paper.
    "troba7": [*make_transfer_cells("cifarfs", "cifarfs", """
        adml:   53.06 22.45
        aq:     73.49 28.49
        rmaml:  57.95 35.30
        troba:  64.90 43.34"""), *make_transfer_cells("miniimagenet", "miniimagenet", """
        adml:   26.72  6.81
        aq:     39.47 13.52
        rmaml:  43.98 21.47
        troba:  47.56 18.18""")],
    "troba8": [*make_transfer_cells("cifarfs", "cifarfs", """
        troba --meta_learner maml:    52.79 32.50
        troba --meta_learner fomaml:  53.42 35.95
        troba:                        64.90 43.34"""), *make_transfer_cells("miniimagenet", "miniimagenet", """
        troba --meta_learner maml:    37.58 14.23
        troba --meta_learner fomaml:  33.87 15.60
        troba:                        47.56 18.18""")],
    "troba9": [*make_transfer_cells("cifarfs", f"miniimagenet {UNSEEN_DOMAINS}", """
        troba --meta_learner maml --attack_steps_train 3:   34.35 15.76 39.06 20.08 42.32 17.46 57.74 32.70 35.78 15.79
        troba --meta_learner fomaml --attack_steps_train 3: 32.06 16.69 37.97 22.15 37.65 17.50 56.68 34.08 36.33 18.45
        troba --attack_steps_train 3:                       44.64 15.75 53.25 28.05 50.78 22.44 70.08 41.52 40.08 16.88
        aq --attack_steps_train 3:                          33.79  1.59 36.41  2.27 39.35  2.88 58.69  6.59 37.39  2.30
        troba --meta_learner maml:                          32.57 16.12 38.90 22.51 39.44 16.52 56.79 32.83 36.58 16.56
        troba --meta_learner fomaml:                        31.71 17.40 37.33 23.28 38.63 18.79 59.57 36.79 37.94 21.34
        troba:                                              45.82 24.12 51.46 30.06 48.56 25.23 66.49 42.16 38.29 19.43
        aq:                                                 33.09  3.32 37.41  5.05 38.37  4.10 60.14 11.03 36.83  4.47
        """), *make_transfer_cells("miniimagenet", f"cifarfs {UNSEEN_DOMAINS}", """
        troba --meta_learner maml --attack_steps_train 3:   57.11 30.76 43.15 20.44 46.00 17.03 62.23 32.60 39.70 16.83
        troba --meta_learner fomaml --attack_steps_train 3: 51.48 29.05 39.22 20.92 37.76 14.66 49.80 25.04 38.02 16.07
        troba --attack_steps_train 3:                       66.48 37.36 59.73 29.35 53.33 20.20 68.93 33.39 42.09 13.73
        aq --attack_steps_train 3:                          66.52 23.01 48.33  5.70 47.12  7.37 66.80 13.65 37.32  4.34
        troba --meta_learner maml:                          56.61 35.18 41.96 24.11 44.97 19.64 62.34 34.73 39.85 19.26
        troba --meta_learner fomaml:                        53.42 35.95 37.91 22.15 39.88 17.40 59.66 33.64 39.93 17.94
        troba:                                              65.45 36.51 59.64 29.73 53.70 20.64 69.84 36.49 42.25 14.42
        aq:                                                 61.97 30.73 47.61 14.21 45.64 13.19 65.40 25.01 37.29  8.85
        """)],
    "troba10": [*make_fine_tuning_cells("""
        cars:      31.47 9.58 6.19
        cub:       18.07 4.49 2.73
        aircraft:  32.12 9.93 6.19""")],
    "troba11": [*make_corrupted_cifar10_cells()],
    "troba12": [*make_obfuscation_cells("troba --meta_learner fomaml --attack_steps_train 3", """
        3 training steps, PGD-20:     35.95 16.69 22.15 17.50 18.45
        3 training steps, PGD-40:     35.35 16.01 21.98 18.12 18.02
        3 training steps, unbounded:   0.47  0.92  0.85  0.55  0.44"""),
    *make_obfuscation_cells("troba --meta_learner fomaml", """
        7 training steps, PGD-20:     36.01 17.40 23.28 18.79 21.34
        7 training steps, PGD-40:     36.39 17.49 24.22 18.87 20.92
        7 training steps, unbounded:   0.50  0.59  0.65  0.45  0.48""")],
    "troba-ablations": [*make_ablation_cells()],
}
# fmt: on
