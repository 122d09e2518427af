"""A large teacher learns the digits. A small student then learns from the teacher alone."""

import torch
from torch import nn
from torch.nn import functional

from trainshed import Run, Step


def classifier(width):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))


class Pair(nn.Module):
    """Calling it calls the student, so that is what validation and predictions use."""

    def __init__(self):
        super().__init__()
        self.teacher, self.student = classifier(512), classifier(16)

    def forward(self, images):
        return self.student(images)


class Distil(Step):
    def __init__(self, teacher_epochs, temperature):
        self.teacher_epochs, self.temperature = teacher_epochs, temperature

    def train_step(self, run: Run, batch) -> None:
        teacher, student, (images,) = run.model.teacher, run.model.student, batch.args
        if run.at.epoch < self.teacher_epochs:
            run.optimize("teacher", functional.cross_entropy(teacher(images), batch.target))
            return
        with torch.no_grad():
            soft_labels = (teacher(images) / self.temperature).softmax(1)
        guesses = (student(images) / self.temperature).log_softmax(1)
        gap = functional.kl_div(guesses, soft_labels, reduction="batchmean")
        # The square keeps the gradients' size as it would be with no temperature.
        run.optimize("student", gap * self.temperature**2)
