"""nnU-Net's own commands under `ridgeline run`, on the CPU. It needs `pip install nnunetv2`."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import SimpleITK
import torch

CASES, SIDE = 6, 24


def write_balls(folder):
    """A made-up data set: a bright ball in noise."""
    generator = np.random.default_rng(0)
    for case in range(CASES):
        offsets = np.indices([SIDE] * 3) - generator.integers(8, 16, (3, 1, 1, 1))
        labels = (np.square(offsets).sum(0) < generator.integers(20, 50)).astype("uint8")
        image = labels + generator.normal(0, 0.5, labels.shape).astype("float32")
        for name, array in ((f"imagesTr/c{case}_0000", image), (f"labelsTr/c{case}", labels)):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            SimpleITK.WriteImage(SimpleITK.GetImageFromArray(array), folder / f"{name}.nii.gz")
    description = {
        "channel_names": {"0": "MR"},
        "labels": {"background": 0, "ball": 1},
        "numTraining": CASES,
        "file_ending": ".nii.gz",
    }
    (folder / "dataset.json").write_text(json.dumps(description))


def test_training_gives_the_same_losses(tmp_path):
    def run(command, **variables):
        folders = {f"nnUNet_{name}": tmp_path / name for name in ("raw", "preprocessed", "results")}
        done = subprocess.run(
            command.split(), env=os.environ | folders | variables, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stderr

    def train(prefix):
        results = tmp_path / f"results{len(prefix)}"
        shown = run(
            f"{prefix} nnUNetv2_train 1 3d_fullres 0 -tr ShortTrainer -device cpu",
            nnUNet_results=results,
            nnUNet_extTrainer=Path(__file__).with_name("trainers"),
            nnUNet_n_proc_DA="0",  # workers would deliver batches in any order
            nnUNet_def_n_proc="1",
        )
        (checkpoint,) = results.rglob("checkpoint_final.pth")
        assert b"ridgeline" not in checkpoint.read_bytes().replace(bytes(tmp_path), b"")
        log = torch.load(checkpoint, weights_only=False)["logging"]
        return [*log["train_losses"], *log["val_losses"]], shown

    write_balls(tmp_path / "raw" / "Dataset001_Balls")
    run("nnUNetv2_plan_and_preprocess -d 1 -c 3d_fullres -np 1 -npfp 1")
    expected, _ = train("")
    assert len(expected) == 6
    for prefix in ("ridgeline run", "ridgeline run --channels-last"):
        found, shown = train(prefix)
        assert found == pytest.approx(expected, abs=1e-4)
        assert shown.count("ridgeline run: accelerated PlainConvUNet (10 norms)") == 1
