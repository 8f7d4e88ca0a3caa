import json
import os
import re
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import nn

import common
import data
from studies import benchmark
from studies._lib import scripts

PROJECT_ROOT = Path(__file__).parent.parent
MAML_FAMILY = ("maml", "adml", "aq", "rmaml", "its_maml")
TINY_SETTINGS = {
    **{"dataset": "glyphs", "backbone": "conv4", "image_size": 28, "n_way": 3, "n_query": 3, "meta_batch": 2},
    **{"inner_steps": 2, "inner_steps_test": 2, "attack_steps_test": 2, "steps": 4, "val_tasks": 2, "test_tasks": 4},
    **{"device": "cpu", "plain": True},
}
TRACED_SETTINGS = {"plain": False, "steps": 10**6}  # enough steps for the default path to trace task_loss
CPU = torch.device("cpu")


def make_flags(**settings):
    """The command-line arguments for TINY_SETTINGS with `settings`. False and None omit a flag."""
    arguments = []
    for name, value in (TINY_SETTINGS | settings).items():
        if value is True:
            arguments.append(f"--{name}")
        elif value is not False and value is not None:
            arguments += [f"--{name}", *map(str, value if isinstance(value, tuple) else [value])]
    return arguments


def make_command(method="its_maml", **settings):
    return [sys.executable, str(PROJECT_ROOT / f"{method}.py"), *make_flags(**settings)]


def run_python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=200)


def read_released_file(commit, path):
    """The content of `path` in an earlier release."""
    process = subprocess.run(["git", "show", f"{commit}:{path}"], cwd=PROJECT_ROOT, capture_output=True)
    if process.returncode:
        pytest.skip("needs the repository's history")
    return process.stdout


def list_python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (PROJECT_ROOT / page).read_text(encoding="utf-8"), re.S)


def make_config(method="its_maml", **settings):
    config_type = scripts.import_script(method).Config
    settings = TINY_SETTINGS | settings
    return config_type(**{name: value for name, value in settings.items() if name not in config_type.unused_settings})


def train_and_test(method="its_maml", **settings):
    return scripts.import_script(method).main(make_config(method, **settings))


@cache
def load_glyphs(size=28, channels=1):
    return data.load("glyphs", "val", size, channels=channels)


def make_smooth_encoder(channels=1):
    """An encoder with no ReLU or max pooling, so that it is differentiable everywhere."""
    return nn.Sequential(
        *(nn.Conv2d(channels, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.Tanh()),
        *(nn.Conv2d(4, 4, 3, 2, bias=False), nn.BatchNorm2d(4), nn.Tanh(), nn.AvgPool2d(2)),
    )


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class MetaStep:
    """The model, tasks and noise of one outer step, in float64 by default."""

    def __init__(self, method="its_maml", encoder=None, dtype=torch.float64, on=CPU, channels=1, **settings):
        self.method = method
        self.module = scripts.import_script(method)
        self.config = make_config(method, **settings)
        self.dtype = dtype
        size = self.config.image_size
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            if encoder:
                model = common.Classifier(encoder(channels), self.config.n_way, channels, size)
            else:
                self.config.dataset = "cifarfs" if channels == 3 else "glyphs"
                _, model = scripts.extract_adapt_and_model(self.module, self.config)
            if encoder and method == "troba" and self.config.meta_learner == "metasgd":
                weights = model.encoder.named_parameters("encoder")
                model.rates = nn.ParameterDict({n.replace(".", "_"): 0.2 * torch.rand_like(p) for n, p in weights})
            with torch.no_grad():  # weights of 1 and biases of 0 would hide a misplaced factor
                for p in model.parameters():
                    p += 0.1 * torch.randn_like(p) * (p.ndim == 1)
        self.learner = common.Learner(self.config, model.to(dtype), load_glyphs(size, channels), on)
        self.executor = self.learner.executor
        self.model = self.learner.model
        self.params = common.detach(common.trainable(self.model))
        self.sample_next()

    def sample_next(self):
        """Sample the tasks and noise of the next step."""
        self.learner.step += 1
        tasks = self.learner.sample_tasks()
        batch = (tasks, benchmark.sample_noise(self.method, self.learner, tasks))
        self.tasks, self.noises = common.map_leaves(
            lambda x: x.to(self.dtype) if x.is_floating_point() else x, torch.Tensor, batch
        )
        self.task, self.noise = common.pick((self.tasks, self.noises), 0)

    def force_tracing(self):
        self.executor._should_trace = lambda _: True
        return self

    def compute_losses(self, params=None):
        return self.module.task_loss(self.model, params or self.params, self.task, self.noise, self.config)

    def compute_gradient(self, task_loss=None):
        self.learner.backward(task_loss or self.module.task_loss, self.tasks, self.noises)
        parameters = common.trainable(self.model).values()  # ProtoNet's head gets no gradient
        return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters])

    def make_scorer(self):
        fit = partial(common.fit_predictor, self.model, self.params, self.module.adapt, self.config)
        return partial(common.score_task, fit, self.config, {})

    def compute_scores(self):
        """The accuracies on this step's tasks, each (task,)."""
        score = self.make_scorer()
        with common.evaluation_mode(self.model):
            scores = [score(*common.pick((self.tasks, self.noises), i)) for i in range(len(self.tasks.query))]
        return {name: torch.stack([task_scores[name] for task_scores in scores]) for name in scores[0]}


def make_run(method="its_maml", model=None, **settings):
    return common.Run(make_config(method, **settings), scripts.import_script(method).adapt, model)


def train_step(run, task_loss=None):
    """One iteration of a script's outer loop."""
    tasks = run.sample_tasks()
    noise = benchmark.sample_noise(run.config.method, run, tasks)
    losses = run.backward(task_loss or scripts.import_script(run.config.method).task_loss, tasks, noise)
    run.optimizer.step()
    run.log(losses)
    return losses


def finish_run(run):
    for _ in run.steps():
        train_step(run)
    return run.test()


def make_classifier(*layers):
    return common.Classifier(nn.Sequential(*layers), TINY_SETTINGS["n_way"], 1, TINY_SETTINGS["image_size"])


def get_accuracies(results):
    return {row["attack"]: row["accuracy"] for row in results["results"]}


def read_log(directory):
    return [json.loads(line) for line in Path(directory, "log.jsonl").read_text().splitlines()]


def read_directory(directory):
    return {file.name: file.read_bytes() for file in Path(directory).iterdir()}


def get_cli_error(*argv, method="its_maml"):
    """The one-line message with which a command exits."""
    module = scripts.import_script(method)
    with pytest.raises(SystemExit) as exit_info, common.one_line_errors():
        module.main(common.parse(module.Config, list(argv)))
    assert exit_info.value.code.startswith("error: ") and "\n" not in exit_info.value.code
    return exit_info.value.code


def write_glyph_classes(path, class_indices, image_indices):
    for c in class_indices:
        Path(path, f"class {c}").mkdir(parents=True, exist_ok=True)
        for i in image_indices:
            image = Image.fromarray(load_glyphs(32).images[30 * c + i, ..., 0].numpy())
            image.save(Path(path, f"class {c}", f"{i}.png"))
    return os.fspath(path)


def compute_relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def load_weights(path):
    return torch.cat([value.flatten() for value in torch.load(path, weights_only=True)["model"].values()])
