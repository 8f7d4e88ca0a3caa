"""timm and transformers encoders. Tests that download weights are opt-in: pytest -m pretrained_weights"""

import pytest
import torch
from helpers import get_accuracies, list_python_blocks, train_and_test, write_glyph_classes

import common
import its_maml
import studies
from data import InputError
from studies import compare, ridge
from studies._lib import scripts

timm = pytest.importorskip("timm")
RESNET = "timm/resnet18.a1_in1k"
SMALL_VIT = "timm/test_vit.r160_in1k"  # its fixed input size is 160 px


@pytest.fixture
def mock_download(monkeypatch):
    """Replace pretrained weights by random ones that look trained. Returns whether each model was to be downloaded."""

    def create_model(name, pretrained, **options):
        downloads.append(pretrained)
        model = create_random_model(name, **options)
        if pretrained:
            model(torch.rand(4, 3, 32, 32))  # updates the running statistics
            for p in model.parameters():
                p.data += 0.01 * torch.randn_like(p)
        return model

    downloads = []
    create_random_model = timm.create_model
    monkeypatch.setattr(timm, "create_model", create_model)
    return downloads


@pytest.mark.parametrize(
    ("method", "backbone"),
    [("its_maml", SMALL_VIT), ("troba", "timm/test_resnet.r160_in1k"), ("ridge", "timm/test_resnet.r160_in1k")],
)
@pytest.mark.slow
def test_timm_backbone_trains_and_loads_without_a_download(method, backbone, mock_download):
    settings = {
        "image_size": 32,
        "steps": 1,
        "meta_batch": 1,
        "attack_steps_train": 1,
        "attacks": (),
        "select": "clean",
    }
    results = train_and_test(method, backbone=backbone, out="run", **settings)
    assert (results["config"]["backbone"], results["config"]["meta_lr"]) == (
        backbone,
        1e-5 if "vit" in backbone else 1e-4,
    )
    assert (results["config"]["head"] == "zero") == (method == "its_maml")
    module = scripts.import_script(method)
    assert module.main(module.Config(eval="run", device="cpu"))["results"] == results["results"]
    assert module.main(module.Config(out="run", resume=True, steps=2, device="cpu"))["steps"] == 2
    assert mock_download == [True, False, False]


def test_timm_encoder_normalizes_its_input(mock_download):
    encoder = common.build_model(its_maml.Config(backbone="timm/test_resnet.r160_in1k")).eval().encoder
    images = torch.rand(2, 3, 32, 32)
    mean, std = (torch.tensor(encoder.network.pretrained_cfg[name])[:, None, None] for name in ("mean", "std"))
    torch.testing.assert_close(encoder(images), encoder.network((images - mean) / std))


@pytest.mark.parametrize("name", ["no_such_model", "resnet18.no_such_tag"])
def test_unknown_timm_model_is_named(name):
    with pytest.raises(InputError, match=f"^cannot create --backbone timm/{name}"):
        common.build_model(its_maml.Config(backbone=f"timm/{name}"))


def test_result_on_an_imagenet_subset_is_marked(mock_download, tmp_path, capsys):
    write_glyph_classes(tmp_path / "root" / "miniimagenet" / "test", range(4), range(6))
    settings = {"image_size": 32, "steps": 0, "attacks": (), "test_dataset": ("miniimagenet", "glyphs")}
    results = train_and_test(backbone=SMALL_VIT, out="pretrained", **settings)
    assert [row.get("imagenet_overlap") for row in results["results"]] == [True, None]
    assert capsys.readouterr().out.count(f"({common.IMAGENET_OVERLAP_LABEL}), 1-shot  ") == 1
    train_and_test(out="scratch", **settings)
    rows = compare.main(["scratch", "pretrained"])
    assert [common.IMAGENET_OVERLAP_LABEL in row["run"] for row in rows] == [False, True, False, False]
    assert common.IMAGENET_OVERLAP_LABEL in studies.load("pretrained", script="its_maml").describe_run()["dataset"]


@pytest.mark.pretrained_weights
def test_pretrained_resnet_learns_with_default_flags_and_loads_offline(monkeypatch):
    settings = {"dataset": "glyphs", "backbone": RESNET, "n_query": 3, "test_tasks": 4, "attacks": (), "device": "cpu"}
    assert get_accuracies(ridge.main(ridge.Config(**settings, steps=0, k_test=5)))["clean"] > 40  # chance is 20
    settings |= {
        "steps": 1,
        "meta_batch": 1,
        "inner_steps": 1,
        "inner_steps_test": 1,
        "val_tasks": 2,
        "select": "clean",
    }
    results = its_maml.main(its_maml.Config(**settings, k_test=5, out="run"))
    assert get_accuracies(results)["clean"] > 35
    monkeypatch.setattr(timm.models._builder, "load_pretrained", None)
    assert its_maml.main(its_maml.Config(eval="run", device="cpu"))["results"] == results["results"]


@pytest.mark.pretrained_weights
def test_dinov2_recipe_trains_at_second_order(capsys):
    pytest.importorskip("transformers")
    write_glyph_classes("photos", range(20), range(18))
    namespace = {"torch": torch, "nn": torch.nn, "common": common, "its_maml": its_maml}
    (recipe,) = [block for block in list_python_blocks("docs/extending.md") if "transformers" in block]
    exec(recipe, namespace)
    run = namespace["pretrained"]
    assert (run.config.first_order, run.config.inner_lr, run.config.head) == (False, 1e-4, "zero")
    assert "unchecked" not in capsys.readouterr().err
    tasks = run.sample_tasks()
    run.config.meta_batch = 1
    tasks = common.map_leaves(lambda x: x[:1, ::5], torch.Tensor, tasks)  # a few images, to save time
    run.config.steps = 1  # too short to trace
    run.backward(its_maml.task_loss, tasks, torch.rand_like(tasks.query))
    gradient = run.model.encoder.network.embeddings.position_embeddings.grad  # which DINOv2 casts to float32
    assert gradient.isfinite().all() and gradient.any()
