"""A job's model, loss and evaluators, called as the loop calls them."""

import json

import torch
from torch import nn

from tests.support.components import CPU, UNKNOWN, job
from tests.support.data import OWN_MODEL
from trainshed import Step
from trainshed.components.evaluators import build_evaluators
from trainshed.components.losses import build_loss
from trainshed.task.resolver import TaskResolver


def ends_in_sigmoid():
    return nn.Sequential(nn.Linear(4, 1), nn.Sigmoid())


class ReturnsProbabilities(Step):
    def train_step(self, run, batch):
        chances = run.model(*batch.args)[:, 0]
        run.optimize("main", nn.functional.binary_cross_entropy(chances, batch.target.float()))

    def validation_step(self, run, batch):
        return {"logits": run.model(*batch.args)}


class Parts:
    def __init__(self, module, info=UNKNOWN, before=None, resumed=False, **keys):
        config, self._fitted = job(**{"model": OWN_MODEL} | keys), {}
        self._module = module
        self.tasks = TaskResolver(
            config, module, info, before=before, fitted=self._fitted, resumed=resumed
        )
        self._loss = build_loss(config, module, self.tasks, CPU)
        self._evaluators = build_evaluators(config, self.tasks, CPU)

    @property
    def task(self):
        return self.tasks.task

    @property
    def fitted(self):
        """As a checkpoint would give it back."""
        return json.loads(json.dumps(self._fitted))

    @torch.no_grad()
    def score(self, *batches):
        """The loss and the evaluators' figures over all the batches."""
        terms = []
        for batch in batches:
            with self.tasks.watching():
                output = self._module(*batch.args, **batch.kwargs)
            terms.append(next(iter(self._loss.terms(output, batch).values())))
            for evaluator in self._evaluators:
                evaluator.update(output, batch)
        figures = {"loss": float(sum(t.total for t in terms) / sum(t.weight for t in terms))}
        for evaluator in self._evaluators:
            figures |= evaluator.compute([evaluator.state()])
        return figures


class SoftmaxWhenDone(nn.Linear):
    def __init__(self):
        super().__init__(12, 3)

    def forward(self, x):
        logits = super().forward(x)
        return logits if self.training else logits.softmax(1)


class TinyCausalLM(nn.Embedding):
    def __init__(self):
        super().__init__(7, 7)

    def forward(self, input_ids, labels):
        return super().forward(input_ids)


def shifted_in_half():
    """Two rows have the next tokens as their labels, and two have the tokens themselves."""
    tokens = torch.arange(5)
    return [{"input_ids": tokens, "labels": labels} for labels in [tokens + 1] * 2 + [tokens] * 2]
