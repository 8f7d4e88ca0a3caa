"""Draw docs/task.png, the diagram of one task, and docs/troba.png, which has TROBA's two views beside it.

python -m docs.draw_diagrams
"""

from pathlib import Path
from typing import Any

from studies._lib import report

COLORS = {"weights": "#dbe9f6", "data": "#eeeeee", "attack": "#fbdcd5", "loss": "#dff0d8"}
GRADIENT_COLOR = "#1f5fa8"
Nodes = dict[str, tuple[float, float, str, str]]  # by name: x, y, the text and the key of its color

TASK_NODES: Nodes = {
    "support": (1.9, 4.0, "support set S", "data"),
    "theta": (0.5, 2.6, "θ\ninitial\nweights", "weights"),
    "inner": (1.9, 2.6, "inner loop\nθ − α ∇CE(S)", "weights"),
    "adapted": (3.4, 2.6, "θ'\nadapted\nweights", "weights"),
    "query": (4.9, 4.0, "queries Q", "data"),
    "attack": (4.9, 2.6, "attack\non θ'", "attack"),
    "adversarial": (6.4, 2.6, "adversarial\nqueries Q*", "attack"),
    "clean_loss": (8.0, 4.0, "clean loss\nCE(Q; θ')", "loss"),
    "adversarial_loss": (8.0, 2.6, "adversarial loss\nCE(Q*; θ')", "loss"),
    "sum": (9.4, 3.3, "sum", "loss"),
}
TASK_EDGES = (
    *("support>inner", "theta>inner", "inner>adapted", "adapted>attack", "query>attack", "attack>adversarial"),
    *("adversarial>adversarial_loss", "query>clean_loss", "clean_loss>sum", "adversarial_loss>sum"),
)
TROBA_NODES: Nodes = {
    "theta": (0.5, 3.3, "θ", "weights"),
    **{f"adapted{n}": (2.0, y, f"θ{n}\ninner step\non t{n}(S)", "weights") for n, y in ((1, 4.0), (2, 2.6))},
    **{
        f"attack{n}": (4.5, y, f"Q{n}*: attack on θ{n} moves\nthe features of t{n}(Q)\naway from t{3 - n}(Q)", "attack")
        for n, y in ((1, 4.0), (2, 2.6))
    },
    "loss1": (7.5, 4.3, "CE + β KL of view 1", "loss"),
    "cosine": (7.5, 3.3, "1 − cos(z1*, z2*)", "loss"),
    "loss2": (7.5, 2.3, "CE + β KL of view 2", "loss"),
    "sum": (9.4, 3.3, "sum", "loss"),
}
TROBA_EDGES = (
    *("theta>adapted1", "theta>adapted2", "adapted1>attack1", "adapted2>attack2", "attack1>loss1", "attack2>loss2"),
    *("attack1>cosine", "attack2>cosine", "loss1>sum", "cosine>sum", "loss2>sum"),
)


def draw_graph(axis: Any, title: str, nodes: Nodes, edges: tuple[str, ...], gradient_label: str) -> None:
    """Draw the forward pass from left to right, and the meta-gradient from "sum" back to "theta" below it."""
    boxes = {}
    for name, (x, y, text, kind) in nodes.items():
        style = {"boxstyle": "round,pad=0.4", "facecolor": COLORS[kind], "edgecolor": "#555555"}
        boxes[name] = axis.text(x, y, text, ha="center", va="center", bbox=style).get_bbox_patch()

    def draw_arrow(start: tuple, end: tuple, **style: Any) -> None:
        axis.annotate("", end[:2], start[:2], arrowprops={"arrowstyle": "-|>", "color": "#333333"} | style)

    for edge in edges:
        source, target = edge.split(">")
        draw_arrow(nodes[source], nodes[target], patchA=boxes[source], patchB=boxes[target])
    left = nodes["theta"][0]
    right, top = nodes["sum"][:2]
    bottom = 1.6
    gradient_style = {"color": GRADIENT_COLOR, "linewidth": 2}
    axis.plot([right, right, left], [top, bottom, bottom], zorder=1, **gradient_style)
    draw_arrow((left, bottom), nodes["theta"], patchB=boxes["theta"], shrinkA=0, **gradient_style)
    axis.text((left + right) / 2, bottom - 0.12, gradient_label, ha="center", va="top", color=GRADIENT_COLOR)
    axis.set(xlim=(0, 9.9), ylim=(1.1, 4.7))
    axis.set_title(title, loc="left", fontweight="bold", fontsize=11)
    axis.axis("off")


def main() -> None:
    task_label = "meta-gradient: back through θ' and the inner loop to θ. The attack is treated as a constant."
    graphs = [
        ("One task of R-MAML and ITS-MAML", TASK_NODES, TASK_EDGES, task_label),
        (
            "One task of TROBA, with two augmentations t1 and t2",
            TROBA_NODES,
            TROBA_EDGES,
            "meta-gradient, through θ1 and θ2",
        ),
    ]
    for name, selection in {"task": graphs[:1], "troba": graphs}.items():
        size = (9, 2.9 * len(selection))
        figure, axes = report.import_pyplot().subplots(
            len(selection), figsize=size, squeeze=False, layout="constrained"
        )
        for axis, graph in zip(axes[:, 0], selection, strict=True):
            draw_graph(axis, *graph)
        report.save_figure(figure, Path(__file__).with_name(f"{name}.png"))


if __name__ == "__main__":
    main()
