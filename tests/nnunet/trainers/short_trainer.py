"""nnU-Net's trainer has no seed, and its epochs are long."""

import random

import numpy as np
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer


class ShortTrainer(nnUNetTrainer):
    def initialize(self):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        self.num_epochs, self.num_iterations_per_epoch, self.num_val_iterations_per_epoch = 3, 3, 1
        super().initialize()
