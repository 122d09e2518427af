"""Label shifts and token counts, against the losses of real Hugging Face models."""

import math

import peft
import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

from tests.support.components import randint, randn
from tests.support.tasks import Parts
from trainshed.data.base import Batch
from trainshed_core.errors import JobError

# As many positions as tokens, so that the shapes do not show the class axis either.
SIZE = 8
TOKENS, OTHERS = randint(SIZE, 4, SIZE), randint(SIZE, 4, SIZE, seed=1)
UNEVEN = torch.arange(SIZE) >= torch.tensor([[8], [2], [5], [3]])
IDS = {"vocab_size": SIZE, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LAYERS = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
HALVES = {
    f"{half}_{key}": value
    for half in ("encoder", "decoder")
    for key, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 8}.items()
} | {"d_model": 8, "decoder_start_token_id": 1, "init_std": 0.5}
PERPLEXITY = [{"type": "perplexity"}]


def llama(**keys):
    return hf.LlamaForCausalLM(hf.LlamaConfig(**IDS, **LAYERS, initializer_range=0.5, **keys))


def whisper():
    config = hf.WhisperConfig(**IDS, **HALVES, num_mel_bins=4, max_source_positions=3)
    return hf.WhisperForConditionalGeneration(config)


def bert_to_bert():
    halves = hf.BertConfig(**IDS, **LAYERS), hf.BertConfig(**IDS, **LAYERS)
    config = hf.EncoderDecoderConfig.from_encoder_decoder_configs(*halves)
    config.decoder_start_token_id, config.pad_token_id = 1, 0
    return hf.EncoderDecoderModel(config)


def adapted(config):
    return lambda: peft.get_peft_model(llama(), config)


class Wrapper(nn.Module):
    """Returns a plain dict with some of the fields."""

    def __init__(self, inner, *names):
        super().__init__()
        self.inner, self.names = inner, names

    def forward(self, **inputs):
        output = self.inner(**inputs)
        return {name: output[name] for name in self.names}


def batches(labels=TOKENS, **inputs):
    """The whole batch, and then its rows."""
    inputs = (inputs or {"input_ids": TOKENS}) | {"labels": labels.masked_fill(UNEVEN, -100)}
    for rows in (slice(None), *(slice(row, row + 1) for row in range(4))):
        kwargs = {key: v[rows] if torch.is_tensor(v) else v for key, v in inputs.items()}
        yield Batch((), kwargs, kwargs["labels"], len(kwargs["labels"]))


MODELS = {
    "llama": (llama, {}, 1),
    "llama as a tuple": (llama, {"input_ids": TOKENS, "return_dict": False}, 1),
    "gpt2": (
        lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**IDS, n_embd=8, n_layer=1, n_head=2)),
        {},
        1,
    ),
    "lora": (adapted(peft.LoraConfig(task_type="CAUSAL_LM", r=2)), {}, 1),
    "lora without a task type": (adapted(peft.LoraConfig(r=2)), {}, 1),
    "prompt tuning": (
        adapted(peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)),
        {},
        1,
    ),
    "bart's decoder": (lambda: hf.BartForCausalLM(hf.BartConfig(**IDS, **HALVES)), {}, 0),
    "whisper's decoder": (lambda: hf.WhisperForCausalLM(whisper().config), {}, 0),
    "bart": (lambda: hf.BartForConditionalGeneration(hf.BartConfig(**IDS, **HALVES)), {}, 0),
    "whisper": (whisper, {"input_features": randn(4, 4, 6)}, 0),
    "bert to bert": (bert_to_bert, {"input_ids": OTHERS}, 0),
    "masked bert": (lambda: hf.BertForMaskedLM(hf.BertConfig(**IDS, **LAYERS)), {}, 0),
}


@pytest.mark.parametrize("loss", [None, {"type": "cross_entropy"}])
@pytest.mark.parametrize("name", MODELS)
def test_rows_add_up_to_the_models_own_loss_on_the_whole_batch(name, loss):
    make, inputs, shift = MODELS[name]
    torch.manual_seed(0)
    model, (whole, *rows) = make().eval(), batches(**inputs)
    expected = model(**whole.kwargs)[0].item()
    parts = Parts(model, loss=loss, evaluators=PERPLEXITY)
    figures = {"loss": expected, "perplexity": math.exp(expected)}
    assert parts.score(*rows) == pytest.approx(figures, rel=1e-5)
    assert parts.task.label_shift == shift


@pytest.mark.parametrize("fields", [("logits",), ("loss",), ("loss", "logits")])
@pytest.mark.parametrize("name", ["llama", "lora", "bart", "bert to bert"])
def test_a_wrapper_that_returns_a_dict_changes_nothing(name, fields):
    make, inputs, _ = MODELS[name]
    torch.manual_seed(0)
    model, (whole, *rows) = make().eval(), batches(**inputs)
    expected = model(**whole.kwargs).loss.item()
    assert Parts(Wrapper(model, *fields)).score(*rows)["loss"] == pytest.approx(expected, rel=1e-5)


class Bigrams(nn.Embedding):
    def __init__(self):
        super().__init__(SIZE, SIZE)

    def forward(self, input_ids, labels=None):
        return {"logits": super().forward(input_ids)}


class BigramsForCausalLM(Bigrams):
    pass


def next_token_loss(model):
    labels = TOKENS.masked_fill(UNEVEN, -100)
    return F.cross_entropy(model(TOKENS)["logits"][:, :-1].mT, labels[:, 1:]).item()


def test_a_causal_model_of_the_jobs_own_is_shifted_unless_its_labels_are():
    model = BigramsForCausalLM()
    expected = {"loss": pytest.approx(next_token_loss(model))}
    assert Parts(model).score(next(batches())) == expected
    labels = F.pad(TOKENS.masked_fill(UNEVEN, -100)[:, 1:], (0, 1), value=-100)
    assert (
        Parts(model).score(Batch((), {"input_ids": TOKENS, "labels": labels}, labels, 4))
        == expected
    )


def test_labels_that_repeat_the_input_of_an_unknown_model_are_asked_about():
    model = Bigrams()
    with pytest.raises(JobError, match=r"Set `task\.label_shift`"):
        Parts(model).score(next(batches()))
    found = Parts(model, task={"label_shift": 1}).score(next(batches()))
    assert found == {"loss": pytest.approx(next_token_loss(model))}


def test_a_batch_that_is_masked_throughout_settles_nothing():
    model, (whole, *_) = MODELS["bart's decoder"][0]().eval(), batches()
    masked = next(batches(TOKENS * 0 - 100))
    found = Parts(model, loss={"type": "cross_entropy"}).score(masked, whole)
    assert found["loss"] == pytest.approx(model(**whole.kwargs).loss.item())
