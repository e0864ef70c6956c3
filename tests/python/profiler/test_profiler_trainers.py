"""Other libraries' loops. The user's own code is a line or two."""

import time

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from ridgeline.profiler import LineProfile

STEPS, PAUSE = 4, 0.05


def slowly(samples):
    time.sleep(PAUSE)
    return torch.utils.data.default_collate(samples)


def assert_sensible(report, source, layer):
    assert (report.steps, report.warnings) == (STEPS, [])
    first = report.findings[0]
    assert first.kind == "input"
    assert first.share >= STEPS * PAUSE * 1e9 / report.time_ns
    assert source in report.sources[first.file][first.line]
    parts = report.steady.parts
    assert all(0 < parts[name] < parts["data"] for name in ("forward", "backward", "optimiser"))
    (found,) = [each for each in report.layers if each.name == layer]
    assert (found.calls, found.backward_ns > 0) == (STEPS, True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_lightning():
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.encoder, self.head = nn.Sequential(nn.Linear(4, 8), nn.ReLU()), nn.Linear(8, 1)

        def training_step(self, batch, index):
            return self.head(self.encoder(batch)).square().mean()

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    loader = DataLoader(torch.ones(16, 4), 2, collate_fn=slowly)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet)
    with LineProfile(skip=1, steps=STEPS) as profile:
        trainer.fit(Task(), loader, loader)
    assert_sensible(profile.report(), "trainer.fit", "encoder.0")
    assert {layer.model for layer in profile.report().layers} == {"Task"}


def test_hugging_face(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1)
    tokens = torch.arange(8)
    options = transformers.TrainingArguments(
        tmp_path, max_steps=6, save_strategy="no", disable_tqdm=True, use_cpu=True
    )
    samples = [{"input_ids": tokens, "labels": tokens}] * 64
    trainer = transformers.Trainer(transformers.GPT2LMHeadModel(config), options, slowly, samples)
    with LineProfile(skip=1, steps=STEPS) as profile:
        trainer.train()
    assert_sensible(profile.report(), "trainer.train", "transformer.h.0.mlp.c_fc")
