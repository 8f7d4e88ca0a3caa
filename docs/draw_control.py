"""Draw docs/control.png: the clean accuracy that further training shots add to MAML, and to the robust model.

python -m docs.draw_control
"""

import statistics
from pathlib import Path

from docs.refresh import pair_seeds
from studies._lib import report, results

TEST = ("cifarfs", 1)
METHODS_BY_CURVE = {  # the method with one training shot, and with more
    "MAML": ("maml", "maml"),
    "robust: ITS-MAML over R-MAML": ("rmaml", "its_maml"),
}


def compute_gains(baseline_method: str, method: str, shots: int) -> list[float]:
    """For each seed of both: the clean accuracy of `method` minus that of the one-shot `baseline_method`."""
    pairs = pair_seeds(
        f"cifarfs/cheap/cifarfs-{baseline_method}-k1-seed*", f"cifarfs/cheap/cifarfs-{method}-k{shots}-seed*"
    )
    return [results.compute_difference([first], [second], TEST, "clean")["mean"] for first, second in pairs]


def main() -> None:
    figure, axis = report.import_pyplot().subplots(figsize=(5.5, 3.3), layout="constrained")
    for color, (label, methods) in zip(("C0", "C3"), METHODS_BY_CURVE.items(), strict=True):
        means = {1: 0.0}
        for shots in (2, 6):
            gains = compute_gains(*methods, shots)
            means[shots] = statistics.mean(gains)
            axis.plot([shots] * len(gains), gains, "o", color=color, fillstyle="none")
        axis.plot(means.keys(), means.values(), color=color, label=label)
    axis.set(xlabel="training shots", ylabel="gain in clean accuracy (points)", xticks=list(means))
    axis.set_title("CIFAR-FS, 1-shot tests. A circle is one seed, and a line is their mean.", fontsize=10)
    figure.legend(loc="outside lower center", ncols=2, fontsize=9, frameon=False)
    report.save_figure(figure, Path(__file__).with_name("control.png"))


if __name__ == "__main__":
    main()
