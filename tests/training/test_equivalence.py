"""However a batch is split and synced, the result is plain PyTorch's."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.support import training_code
from tests.support.plain_training import assert_matches, cross_entropy, train_plainly
from tests.support.training_code import job, python

EVERY_WAY = ["one", "micro", "shared", "three", "gloo", "nodes", "fsdp"]
EVERY_STRATEGY = ["shared", "nodes", "fsdp"]

ADAMW = {"type": "adamw", "learning_rate": 0.01, "weight_decay": 0.1, "eps": 1e-4}
adamw = partial(torch.optim.AdamW, lr=0.01, weight_decay=0.1, eps=1e-4)


@pytest.mark.parametrize("way", EVERY_WAY)
def test_class_weights_and_a_last_batch_of_one_row(run, way):
    weights = [0.2, 1.0, 5.0]
    config = job(loss={"type": "cross_entropy", "class_weights": weights}, optimizer=ADAMW)
    plain = train_plainly(config, partial(cross_entropy, weight=torch.tensor(weights)), adamw)
    assert plain.rows[-1] == 1
    assert_matches(run(config, way), plain)


@pytest.mark.parametrize("way", ["one", "micro", "gloo", "fsdp"])
def test_uneven_token_counts_and_tied_weights(run, way):
    config = job(python("Tagger", tied=True), python("tokens", rows=50))
    assert_matches(run(config, way), train_plainly(config))


def test_a_batch_with_no_counted_target_changes_nothing_and_is_no_divergence(run):
    config = job(python("Tagger"), python("tokens", rows=49), epochs=1)
    config["optimizer"] = {"type": "sgd", "learning_rate": 0.1}
    result = run(config, "shared").finished()
    last = result.events("loss")[-1]
    assert (last.at.iteration, last.value, last.weight) == (3, 0, 0)
    before = run(config | {"iterations": 3}, "shared").finished()
    torch.testing.assert_close(result.weights, before.weights, atol=0, rtol=0)


@pytest.mark.parametrize("way", ["one", *EVERY_STRATEGY])
def test_unused_parameters_are_not_stepped(run, way):
    config = job(python("Branching"), optimizer=ADAMW, batch_size=8)
    skipped = []
    plain = train_plainly(
        config, optimizer=adamw, before_step=lambda m, *_: skipped.append(m.rare.bias.grad is None)
    )
    assert set(skipped) == {True, False}
    assert_matches(run(config, way), plain)


@pytest.mark.parametrize("way", ["micro", "gloo"])
def test_terms_with_denominators_of_their_own_and_a_penalty(run, way):
    weights = [0.2, 1.0, 5.0]
    terms = [
        {"name": "weighted", "loss": {"type": "cross_entropy", "class_weights": weights}},
        {"name": "even", "weight": 0.5, "loss": {"type": "cross_entropy"}},
        {"name": "decay", "weight": 0.01, "loss": {"type": "l2_penalty"}},
    ]
    config = job(loss={"type": "composite", "terms": terms})
    even = []

    def loss(model, x, y):
        even.append(cross_entropy(model, x, y))
        decay = sum(p.square().sum() for p in model.parameters() if p.ndim > 1)
        weighted = cross_entropy(model, x, y, weight=torch.tensor(weights))
        return weighted + 0.5 * even[-1] + 0.01 * decay

    plain, result = train_plainly(config, loss), run(config, way).finished()
    assert_matches(result, plain)
    assert result.curve("even") == pytest.approx([value.item() for value in even], abs=1e-5)


def test_a_rank_whose_first_term_counts_nothing_still_adds_its_other_terms(run):
    terms = [
        {"name": "rare", "loss": {"type": "cross_entropy", "class_weights": [0, 0, 1]}},
        {"name": "even", "loss": {"type": "cross_entropy"}},
    ]
    config = job(loss={"type": "composite", "terms": terms}, batch_size=6, iterations=6)
    one, three = run(config).finished(), run(config, "three").finished()
    assert 0 in [event.weight for event in three.events("loss")]
    assert three.curve() == pytest.approx(one.curve(), abs=1e-5)


def test_terms_that_share_a_denominator_add_up_to_each_ranks_own_loss(run):
    terms = [
        {"name": "sharp", "loss": {"type": "cross_entropy"}},
        {"name": "smooth", "loss": {"type": "cross_entropy", "label_smoothing": 0.2}},
    ]
    result = run(job(loss={"type": "composite", "terms": terms}, epochs=1), "shared").finished()
    pairs = zip(result.values("sharp"), result.values("smooth"), strict=True)
    assert result.values("loss") == pytest.approx([a + b for a, b in pairs])


@pytest.mark.parametrize("way", ["micro", "three"])
def test_torchs_own_loss_class_is_weighted_by_the_tokens_that_it_counts(run, way):
    loss = {"type": "python", "factory": "torch.nn:CrossEntropyLoss"}
    config = job(python("TaggerWithClassesSecond"), python("tokens", rows=50), loss=loss)
    plain = train_plainly(config, lambda model, x, y: functional.cross_entropy(model(x), y))
    assert_matches(run(config, way), plain)


@pytest.mark.parametrize("way", ["one", "shared", "fsdp"])
def test_clipping_by_norm(run, way):
    config = job()
    config["optimizer"]["clip_norm"] = 0.5
    plain = train_plainly(
        config, before_step=lambda m, *_: nn.utils.clip_grad_norm_(m.parameters(), 0.5)
    )
    assert_matches(run(config, way), plain)


def test_clipping_by_value(run):
    config = job()
    config["optimizer"]["clip_value"] = 0.01
    plain = train_plainly(
        config, before_step=lambda m, *_: nn.utils.clip_grad_value_(m.parameters(), 0.01)
    )
    assert_matches(run(config, "shared"), plain)


@pytest.mark.parametrize("way", ["shared", "gloo"])
def test_listeners_may_change_whole_gradients_and_weights(run, way):
    config = job(listeners=[python("Meddling")])
    plain = train_plainly(
        config,
        before_step=lambda model, *_: training_code.meddle_with_gradients(model),
        after_step=training_code.meddle_with_weights,
    )
    assert_matches(run(config, way), plain)


def test_a_listener_may_supply_the_gradient_of_a_loss_that_has_none(run):
    config = job(python("Gradientless"), listeners=[python("SetsGradient")], loss={"type": "model"})

    def loss(model, x, y):
        return (x - model.centre).square().mean()

    def rescale(model, *_):
        model.centre.grad *= training_code.FEATURES / 2

    assert_matches(run(config, "shared"), train_plainly(config, loss, before_step=rescale))


@pytest.mark.parametrize("way", ["one", "shared"])
def test_sparse_gradients(run, way):
    config = job(python("Tagger", sparse=True), python("tokens", rows=50))
    config["optimizer"] = {"type": "sgd", "learning_rate": 0.1, "momentum": 0.9}
    plain = train_plainly(config, optimizer=partial(torch.optim.SGD, lr=0.1, momentum=0.9))
    assert_matches(run(config, way), plain)


def test_an_optimizer_that_needs_whole_tensors_gets_them(run):
    config = job(optimizer=python("whole_tensor_optimizer"))
    plain = train_plainly(config, optimizer=training_code.whole_tensor_optimizer)
    assert_matches(run(config, "shared"), plain)


def test_parameters_of_mixed_types(run):
    config = job(python("MixedTypes"))
    assert_matches(run(config, "shared"), train_plainly(config))


@pytest.mark.parametrize("way", ["one", "micro", "shared", "nodes"])
@pytest.mark.parametrize("model", ["Conjugating", "Signing"])
def test_lazy_gradients(run, model, way):
    config = job(python(model))
    assert_matches(run(config, way), train_plainly(config))


def test_a_gradient_that_grows_after_its_bucket_was_sent(run):
    config = job(python("Recomputing"))
    assert_matches(run(config, "nodes"), train_plainly(config))


def test_one_device_draws_the_dropout_masks_of_a_plain_script(run):
    config = job(python("mlp", dropout=0.5), seed=7)
    assert_matches(run(config), train_plainly(config))


def test_a_convolutional_model_may_flatten_with_view(run):
    config = job(python("Viewing"), python("images"))
    assert_matches(run(config, "shared"), train_plainly(config))


def test_products_through_onednn(run):
    config = job()
    assert_matches(run(config, prepare=training_code.with_onednn), train_plainly(config))


def test_bf16_is_plain_autocast(run):
    def loss(model, x, y):
        with torch.autocast("cpu", torch.bfloat16):
            return functional.cross_entropy(model(x), y)

    config = job(precision="bf16")
    plain = train_plainly(config, loss)
    assert plain.losses != pytest.approx(train_plainly(config).losses, abs=1e-4)
    assert_matches(run(config), plain, 1e-4)


@pytest.mark.parametrize("way", ["shared", "fsdp"])
def test_fp16_follows_fp32(run, way):
    config = job(data=python("classes", rows=48), precision="fp16")
    assert_matches(run(config, way), train_plainly(config), 5e-3)


def test_frozen_layers_keep_their_weights_and_statistics(run):
    config = job(python("mlp", norm=True), trainable=["3.*", "6.*"])
    torch.manual_seed(0)
    start = training_code.mlp(norm=True).state_dict()
    weights = run(config, "shared").finished().weights
    changed = {name for name in start if not torch.equal(start[name], weights[name])}
    assert changed == {"3.weight", "3.bias", "6.weight", "6.bias"}


@pytest.mark.parametrize("way", ["three", "gloo"])
def test_ranks_hold_the_same_weights_and_buffers_after_every_update(run, way):
    model = python("unseeded")
    result = run(job(model, python("classes", rows=50), listeners=[python("Fingerprint")]), way)
    by_iteration = {}
    for event in result.finished().events("fingerprint"):
        by_iteration.setdefault(event.at.iteration, set()).add(event.value)
    assert [len(values) for values in by_iteration.values()] == [1] * 8
    assert result.weights["1.num_batches_tracked"] == 8


def test_lazy_layers_are_sized_from_the_data(run):
    assert run(job(python("lazy")), "shared").finished().weights["0.weight"].shape == (8, 12)


BUILT_IN = {"type": "mlp", "hidden": [96, 96], "activation": "tanh"}


@pytest.mark.parametrize(
    ("changes", "reducer", "split"),
    [
        ({}, "SharedMemoryReducer", True),
        ({"optimizer": python("whole_tensor_optimizer")}, "SharedMemoryReducer", False),
        ({"model": python("mlp")}, "SharedMemoryReducer", False),
        ({"listeners": [python("Counting")]}, "SharedMemoryReducer", False),
        ({"model": python("MixedTypes")}, "AllReduce", False),
        ({"sharding": "fsdp"}, "FsdpReducer", True),
    ],
)
def test_the_reducer_follows_from_the_job(run, tmp_path, changes, reducer, split):
    prepare = partial(training_code.with_reducers_noted, tmp_path)
    result = run(job(BUILT_IN, iterations=1) | changes, "shared", prepare=prepare).finished()
    weights = sum(tensor.numel() for tensor in result.weights.values())
    kinds, held = zip(*training_code.noted_reducers(tmp_path), strict=True)
    assert kinds == (reducer, reducer)
    assert (sum(held) == weights and min(held) > weights / 3) if split else held == (weights,) * 2


@pytest.mark.parametrize(("way", "clip_norm"), [("shared", None), ("three", 0.5)])
def test_slices_of_a_built_in_model_are_updated_as_the_whole_is(run, way, clip_norm):
    weights = [0.2, 1.0, 5.0]
    config = job(
        BUILT_IN,
        loss={"type": "cross_entropy", "class_weights": weights},
        optimizer=ADAMW | {"clip_norm": clip_norm},
        checkpoints={"every_iterations": 3},
    )
    plain = train_plainly(
        config | {"model": python("built_in_mlp")},
        partial(cross_entropy, weight=torch.tensor(weights)),
        adamw,
        before_step=lambda m, *_: clip_norm and nn.utils.clip_grad_norm_(m.parameters(), clip_norm),
    )
    result = run(config, way)
    assert_matches(result, plain)
    resumed = run(config, way, resume_from=result.checkpoints[0]).finished()
    torch.testing.assert_close(resumed.weights, result.weights, atol=0, rtol=0)
