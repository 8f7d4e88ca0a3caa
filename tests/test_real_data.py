"""Opt-in checks on the real datasets under $ROBUST_MAML_DATA: pytest -m real_data"""

from pathlib import Path

import pytest
from helpers import PROJECT_ROOT, get_accuracies
from PIL import Image

import data
import its_maml
from studies._lib import results as study_results
from studies._lib import scripts

pytestmark = pytest.mark.real_data


@pytest.mark.parametrize(
    ("dataset", "classes", "class_size"), [("cifarfs", [64, 16, 20], 600), ("omniglot", [1028, 172, 423], 20)]
)
def test_splits_have_the_published_sizes(dataset, classes, class_size):
    splits = {name: data.load(dataset, name, data.info(dataset).size) for name in data.SPLIT_PATTERNS}
    assert [len(split.classes) for split in splits.values()] == classes
    assert {size for split in splits.values() for size in split.sizes} == {class_size}
    assert len({name for split in splits.values() for name in split.classes}) == sum(classes)


def test_pretrained_model_rejects_its_renamed_training_classes():
    train = data.load("cifarfs", "train", 32)
    for i, row in enumerate(train.rows.view(64, 600)[:5, :16].flatten()):
        Path(f"copy/{i // 16}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(train.images[row].numpy()).save(f"copy/{i // 16}/{i}.png")
    with pytest.raises(data.InputError, match="is not new"):
        its_maml.main(its_maml.Config(eval="its_maml", test_dataset="copy", k_test=1))


PUBLISHED_RUNS = ["results/cifarfs-its_maml-k2", "results/cifarfs-aq-k1", "results/omniglot/cheap/omniglot-its_maml-k2"]
PUBLISHED_RUNS += ["results/omniglot/omniglot-its_maml-k2"]


@pytest.mark.parametrize("name", [*PUBLISHED_RUNS, "tests/format1-omniglot"])
def test_checkpoint_gives_its_published_accuracies(name):
    run = study_results.read_run(PROJECT_ROOT / name)
    module = scripts.import_script(run.results["method"])
    results = module.main(module.Config(eval=PROJECT_ROOT / name / "best.pt", k_test=1, test_tasks=10, device="cpu"))
    published = {attack: 100 * values[:10].mean().item() for attack, values in next(iter(run.tests.values())).items()}
    assert get_accuracies(results) == pytest.approx(published, abs=0.5)


def test_its_maml_learns_omniglot_with_default_flags():
    """An untrained θ reaches 37. A stalled one gives every image one class, so it is at 20 after one inner step."""
    flags = {"dataset": "omniglot", "steps": 50, "val_tasks": 2, "test_tasks": 20, "attacks": (), "device": "cpu"}
    assert get_accuracies(its_maml.main(its_maml.Config(**flags, out="run")))["clean"] > 55
    assert get_accuracies(its_maml.main(its_maml.Config(eval="run", inner_steps_test=1)))["clean"] > 45
