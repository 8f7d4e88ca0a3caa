"""Test a model that was trained with other code, on this project's episodes and with its attacks."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

import common
import data
from common import Attack, Fit, Results


def score(fit: Fit, name: str, custom_attacks: dict[str, Attack] | None = None, **settings: Any) -> Results:
    """Test any differentiable PyTorch model, write runs/NAME/results.json for `studies.compare`, and return it.

    `fit(images, labels)` adapts to a support set, (image, C, H, W) in [0, 1] and (image,), and returns a function
    from images to logits (image, way). `custom_attacks` are as for `Run.test`. `settings` are those of `common.Config`,
    such as `dataset`, `k_test` and `eps_test`. `dataset` may be a test split from `data.make_split`.
    """

    @dataclass(kw_only=True)
    class Config(common.Config):
        method = name

    settings.setdefault("out", Path("runs", name))
    config = Config(**settings)
    if Path(config.out, "results.json").exists() or Path(config.out, "last.pt").exists():
        raise data.InputError(f"{config.out} already holds a run: change `name` or `out`")
    device = common.prepare_device(config)
    loader = common.SplitLoader(config)
    if "train" in config.in_memory_splits.get(config.dataset, {}):  # it declares what the model was trained on
        loader.add_training_hashes(loader.load_split(config.dataset, "train"))
    splits = {dataset: loader.load_evaluation_split(dataset) for dataset in config.test_dataset}
    score_task = partial(common.score_task, fit, config, custom_attacks or {})
    with common.evaluation_mode(torch.nn.Module()):
        task, _ = common.sample_eval_task(splits[config.test_dataset[0]], 0, config.k_test[0], config, device)
        common.check_predictor(fit(task.support, task.support_labels), task.query, config)
        Path(config.out).mkdir(parents=True, exist_ok=True)
        scores = {
            (dataset, k_shot): common.evaluate_tasks(
                score_task, split, k_shot, config.test_tasks, config, device, common.ExecutionPlan()
            )
            for dataset, split in splits.items()
            for k_shot in config.k_test
        }
    results = Results(
        format=common.FORMAT_VERSION,
        method=name,
        config=config.to_dict() | {"backbone": "custom"},
        steps=0,
        tested_step=0,
        train_seconds=0.0,
        environment=common.get_environment_info(device),
    )
    return common.write_results(results, scores, splits, config)
