"""Adapt a trained model to a few labeled images of new classes, and classify other images, each independently.

SUPPORT has a directory of examples for each class. Each image gets a line: its path, its class and the probability.
With --eps, the line ends in "survives" if no attack changes that prediction, and otherwise in "fooled".
If every image is in a directory that is named after its class, the clean and robust accuracies are printed too.

    python -m studies.classify ridge-miniimagenet SUPPORT photo1.jpg photo2.jpg more_photos/ --eps 2
    python -m studies.classify ridge-miniimagenet SUPPORT --export model.pt2
"""

import sys
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import common
from data import InputError
from studies._lib import arguments, fitted, report, table_formats


def find_true_name(file: Path, argument: Path, class_names: Sequence[str]) -> str | None:
    """The class that a directory of `file` is named after. `argument` is the file itself or one of its ancestors."""
    root = argument.expanduser().absolute()
    root = root if root.is_dir() else root.parent
    directories = file.absolute().parent.relative_to(root.parent).parts
    names = [unicodedata.normalize("NFC", name) for name in directories]
    candidates = [*names[1:], *map("/".join, zip(names, names[1:], strict=False)), *names[:1]]  # Omniglot has 2 levels
    return next((name for name in candidates if name in class_names), None)


def print_accuracy(summary: dict[str, Any], eps: float | None) -> None:
    """Print to stderr, so that stdout keeps one line per image."""
    rows = []
    for name, accuracy in [*summary["classes"].items(), ("all classes", summary)]:
        row = {"class": name, "images": accuracy["images"], "clean %": f"{accuracy['clean']:.1f}"}
        if eps is not None:
            row[f"robust % at eps {eps:g}/255"] = f"{accuracy['robust']:.1f}"
        rows.append(row)
    common.say(table_formats.format_markdown(rows))


def main(argv: Sequence[str] | None = None) -> list[tuple]:
    parser = common.Parser(__doc__)
    parser.add_argument("checkpoint", help="a checkpoint, a run directory or a pretrained model")
    parser.add_argument("support", type=Path, help="a directory of class directories")
    parser.add_argument("images", type=Path, nargs="*", help="images, or directories of them")
    text = "attack each image with FGSM, PGD and CW, which may change a pixel of the resized image by EPS/255"
    parser.add_argument("--eps", dest="eps_test", metavar="EPS", type=float, help=text)
    parser.add_argument("--export", type=Path, metavar="FILE.pt2", help="write the classifier with torch.export")
    args = arguments.add_checkpoint_flags(parser).parse_intermixed_args(argv)
    eps = args.eps_test
    if not args.images and (not args.export or eps is not None):
        raise InputError("give images to classify, or only --export")
    if args.export and args.export.suffix != ".pt2":
        raise InputError(f"--export must end in .pt2, not {args.export}")
    sources = [(file, argument) for argument in args.images for file in fitted.list_images(argument)]
    (run,) = arguments.load_runs(args, [args.checkpoint])
    model = run.fit(args.support)
    if args.export:
        report.rotate_outputs(args.export.expanduser().with_suffix(""), ".pt2")
        model.export(args.export)
        common.say(f"wrote {args.export}")

    files = [file for file, _ in sources]
    predictions = []
    lines = []
    for file, prediction in zip(files, model.iterate_predictions(files, eps), strict=True):
        name, probability, is_robust = prediction
        verdict = [] if eps is None else ["survives" if is_robust else "fooled"]
        common.say("\t".join([str(file), name, f"{probability:.3f}", *verdict]), file=sys.stdout)
        predictions.append(prediction)
        lines.append((file, name, probability, *verdict))
    true_names: list = [find_true_name(file, argument, model.class_names) for file, argument in sources]
    if true_names and None not in true_names:
        print_accuracy(fitted.summarize_accuracy(true_names, predictions), eps)
    elif eps is not None:
        common.say(
            f"{sum(is_robust for _, _, is_robust in predictions)} of {len(predictions)} predictions are unchanged at "
            f"eps {eps:g}/255. This is not an accuracy: {files[true_names.index(None)]} is in no class's directory"
        )
    return lines


if __name__ == "__main__":
    with common.one_line_errors():
        main()
