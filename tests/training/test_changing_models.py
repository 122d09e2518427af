"""Models and optimizers that are unusual, or that job code changes while it trains."""

from functools import partial

import pytest
import torch
from torch import nn

from tests.support import awkward_code, training_code
from tests.support.awkward_code import EDITS, PARTS, edit, edits, python, train_as_a_script
from tests.support.plain_training import assert_matches, train_plainly
from tests.support.ranks import run_ranks

V = "training_validation"


def job(*listeners, parts=(), **more):
    model = python("Composed", parts=list(parts))
    data = training_code.python("classes", rows=20, validation=12)
    keys = {"epochs": 3, "batch_size": 8, "checkpoints": {"every_iterations": 1}}
    return training_code.job(model, data, listeners=list(listeners), **keys) | more


def assert_plain_and_resumable(run, config, way, tolerance=1e-5, restart_at=4):
    plain, validation_losses = train_as_a_script(config)
    result = run(config, way)
    assert_matches(result, plain, tolerance)
    assert result.values("loss", V) == pytest.approx(validation_losses, abs=tolerance)
    resumed = run(config, way, resume_from=result.checkpoints[restart_at]).finished()
    torch.testing.assert_close(resumed.weights, result.weights, atol=1e-7, rtol=0)
    return result


@pytest.mark.parametrize("way", ["one", "shared"])
def test_a_model_of_every_awkward_part(run, way):
    assert_plain_and_resumable(run, job(parts=sorted(PARTS.keys() - {"double"})), way, 1e-4)


@pytest.mark.parametrize("name", EDITS)
def test_a_listeners_edit_holds_on_two_devices_and_after_a_restart(run, name):
    assert_plain_and_resumable(run, job(edit(name)), "shared")


@pytest.mark.parametrize("way", ["one", "gloo"])
def test_a_losss_parameters_are_trained_and_evaluation_uses_them(run, way):
    config = job(loss=python("Tempered"))
    result = assert_plain_and_resumable(run, config, way)
    config |= {"operation": "evaluation", "init_from": {"job": "parent"}}
    scored = run(config, init_from=result.checkpoints[-1]).finished()
    assert scored.values("loss", "evaluation") == pytest.approx(result.values("loss", V)[-1:])


@pytest.mark.parametrize("way", ["one", "three"])
@pytest.mark.parametrize(
    "optimizer",
    [
        {"type": "python", "factory": "torch.optim:LBFGS", "args": {"lr": 0.1, "max_iter": 3}},
        python("Sharpness"),
    ],
    ids=["LBFGS", "after a gradient"],
)
def test_optimizers_that_need_a_closure(run, optimizer, way):
    config = job(optimizer=optimizer, model=training_code.python("mlp", width=4), epochs=2)
    assert_plain_and_resumable(run, config, way, 2e-4)


def test_a_listener_sees_whole_gradients_after_the_update_on_every_rank(run):
    statement = "run.log('norm', nn.utils.get_total_norm([p.grad for p in model.parameters()]))"
    model = {"type": "mlp", "hidden": [96, 96], "activation": "tanh"}
    config = training_code.job(model, listeners=[edits("on_batch_end", statement)])
    norms = []

    def note(model, *_):
        norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]).item()
        norms.extend([norm, norm])

    train_plainly(config | {"model": training_code.python("built_in_mlp")}, before_step=note)
    assert run(config, "shared").values("norm") == pytest.approx(norms, abs=1e-5)


def test_a_gradient_that_a_listener_keeps_is_not_overwritten(run):
    statement = (
        "if at.iteration == 0: self.kept = model.head.bias.grad\nrun.log('kept', self.kept[0])"
    )
    assert len(set(run(job(edits("on_batch_end", statement)), "gloo").values("kept"))) == 1


def test_a_scale_reaches_every_group_of_a_factory_that_regroups_and_the_log_says_so(run):
    config = job(edit("scale the rate"), edit("unfreeze"), optimizer=python("by_shape"))
    result = assert_plain_and_resumable(run, config, "one")
    assert result.values("learning_rate") == [0.02] * 5 + [0.01] * 4
    assert result.values("learning_rate/group 1") == [0.1] * 5 + [0.05] * 4


def test_the_configs_rate_reaches_every_group_unless_the_factory_gave_them_different_ones(run):
    even = job(optimizer=python("by_shape", slow=0.1) | {"learning_rate": 0.05})
    same = job(optimizer={"type": "sgd", "learning_rate": 0.05, "momentum": 0.5})
    assert_matches(run(even), train_as_a_script(same)[0])
    failure = run(job(optimizer=python("by_shape") | {"learning_rate": 0.05})).failure
    assert failure.message.startswith("optimizer.learning_rate: the factory gave its groups")


def test_a_rate_that_a_schedule_would_overwrite_unused_is_refused(run):
    optimizer = {"type": "sgd", "learning_rate": {"type": "cosine", "base": 0.1}}
    failure = run(job(edit("set the rate"), optimizer=optimizer)).failure
    assert "run.scale_learning_rate" in failure.message


def test_a_group_that_is_added_with_no_rate_follows_the_schedule(run):
    thaw = "model.stem.requires_grad_(True)"
    group = "run.optimizer.add_param_group(dict(params=[*model.stem.parameters()]))"
    add, unfreeze = edits("on_train_start", f"{thaw}; {group}"), edits("on_train_start", thaw)
    optimizer = {"type": "sgd", "learning_rate": {"type": "cosine", "base": 0.1}}
    added, unfrozen = (run(job(each, optimizer=optimizer)).finished() for each in (add, unfreeze))
    torch.testing.assert_close(added.weights, unfrozen.weights)


def test_a_layer_that_a_listener_adds_starts_alike_on_all_ranks(run):
    add = "model.head = nn.Linear(12, 3)"
    train = f"{add}; run.optimizer.add_param_group(dict(params=[*model.head.parameters()]))"
    config = job(edits("on_train_start", train))
    assert_matches(run(config, "shared"), train_as_a_script(config)[0])
    failure = run(job(edits("on_train_start", add)), "shared").failure
    assert '"head.weight" was added while the job ran' in failure.message


def test_a_weight_that_is_made_after_the_last_update_needs_no_optimizer(run):
    fold = edits("on_train_end", "nn.utils.remove_spectral_norm(model)")
    model = {"type": "python", "factory": "tests.support.stateful_code:normalised"}
    config = job(fold) | {"model": model}
    plain = nn.utils.remove_spectral_norm(train_as_a_script(config)[0].model)
    torch.testing.assert_close(run(config).finished().weights, dict(plain.state_dict()))


def test_what_a_restart_cannot_rebuild_is_refused_by_name(run):
    grown = job(edits("on_train_start", "model.extra = nn.Linear(1, 1).requires_grad_(False)"))
    tied = job(edits("on_train_start", "model.neck.weight.data = model.stem.weight.data"))
    for config, words in ((grown, '"extra.'), (tied, '"neck.weight" and "stem.weight" share')):
        first = run(config).finished().checkpoints[0]
        assert words in run(config, resume_from=first).failure.message


def test_a_fork_goes_on_with_what_its_parent_unfroze(run):
    config = job(edit("unfreeze"))
    parent = run(config).finished()
    fork = run(job(init_from={"job": "parent"}), init_from=parent.checkpoints[4]).finished()
    torch.testing.assert_close(fork.weights, parent.weights)


@pytest.mark.parametrize("way", ["one", "shared"])
def test_quantization_aware_training_resumes_and_evaluates(run, way):
    """Each epoch ends with one row, which leaves the second rank none."""
    data = training_code.python("classes", rows=17, validation=12) | {"shuffle": False}
    config = job(model=python("quantization_aware")) | {"data": data}
    result, (plain, validation_losses) = run(config, way), train_as_a_script(config)
    assert_matches(result, plain)
    assert result.values("loss", V) == pytest.approx(validation_losses, abs=1e-5)
    resumed = run(config, way, resume_from=result.checkpoints[2]).finished()
    torch.testing.assert_close(resumed.weights, result.weights, atol=0, rtol=0)
    config |= {"operation": "evaluation", "init_from": {"job": "parent"}}
    scored = run(config, init_from=result.checkpoints[-1]).finished()
    model = awkward_code.quantization_aware()
    model.load_state_dict(result.weights)
    rows = training_code.classes(validation=12)["validation"].tensors
    batches = zip(*(tensor.split(8) for tensor in rows), strict=True)
    total = sum(torch.nn.functional.cross_entropy(model(x), y).item() * len(y) for x, y in batches)
    assert scored.values("loss", "evaluation") == pytest.approx([total / 12], abs=1e-5)


@pytest.mark.parametrize(("dtype", "way"), [("bfloat16", "shared"), ("float16", "one")])
def test_16_bit_weights_are_trained_in_fp32(run, dtype, way):
    optimizer = {"type": "adamw", "learning_rate": 1e-5}
    config = job(model=python("in_half_precision", dtype=dtype), optimizer=optimizer)
    torch.manual_seed(0)
    start = awkward_code.in_half_precision(dtype).state_dict()
    result = run(config, way).finished()
    for name, tensor in result.weights.items():
        assert tensor.dtype == torch.float32
        assert 0 < (tensor - start[name]).abs().min() <= (tensor - start[name]).abs().max() < 2e-4
    config |= {"operation": "evaluation", "init_from": {"job": "parent"}}
    scored = run(config, init_from=result.checkpoints[-1]).finished()
    assert scored.values("loss", "evaluation") == pytest.approx(result.values("loss", V)[-1:], 1e-3)


def test_memory_format_is_torchs_own(run):
    images = training_code.python("images")
    config = training_code.job(
        training_code.python("Viewing"), images, memory_format="channels_last"
    )
    assert "view size is not compatible" in run(config).failure.message
    check = "run.log('last', not model.convolutions[1].weight.is_contiguous())"
    cnn = config | {
        "model": {"type": "cnn", "channels": [2, 3]},
        "listeners": [edits("on_batch_end", check)],
    }
    converted, usual = run(cnn, "shared"), run(cnn | {"memory_format": "contiguous"})
    assert (set(converted.values("last")), set(usual.values("last"))) == ({1}, {0})
    torch.testing.assert_close(converted.weights, usual.weights)


def test_fsdp_gathers_in_the_type_that_it_computes_in(run):
    model = training_code.python("mlp", norm=True)
    watch = (
        "model[3].register_forward_pre_hook("
        "lambda layer, _: run.log('bytes', layer.weight.element_size()))"
    )
    config = job(edits("on_train_start", watch), model=model, precision="bf16")
    sharded, whole = run(config, "fsdp").finished(), run(config, "gloo").finished()
    assert set(sharded.values("bytes")) == {2}
    assert sharded.curve() == pytest.approx(whole.curve(), abs=0.03)


def test_fsdp_before_torch_2_13_refuses_models_that_may_leave_a_parameter_unused(tmp_path):
    start = partial(run_ranks, folder=tmp_path, ranks=2, prepare=training_code.as_before_torch_2_13)
    start(job(model={"type": "mlp"}, sharding="fsdp")).finished()
    failure = start(job(model=training_code.python("Branching"), sharding="fsdp")).failure
    assert "before torch 2.13" in failure.message


def test_a_sparse_table_is_not_given_to_a_fused_kernel(run):
    model, data = (
        training_code.python("Tagger", sparse=True),
        training_code.python("tokens", rows=50),
    )
    optimizer = {"type": "adagrad", "learning_rate": 0.1, "eps": 1e-3}
    config = training_code.job(model, data, optimizer=optimizer)
    adagrad = partial(torch.optim.Adagrad, lr=0.1, eps=1e-3)
    assert_matches(run(config), train_plainly(config, optimizer=adagrad))


def test_a_rate_that_is_set_before_the_first_update_is_used(run):
    schedule = "torch.optim.lr_scheduler.LinearLR(run.optimizer, 0.1, total_iters=6)"
    start = edits("on_train_start", f"run.schedule = {schedule}")
    config = job(start, edits("on_batch_end", "run.schedule.step()"))
    result = run(config)
    assert_matches(result, train_as_a_script(config)[0])
    assert result.values("learning_rate")[0] == pytest.approx(0.01)


def test_another_model_in_the_place_of_the_jobs_is_refused(run):
    swap = edits("on_epoch_end", "run.model = nn.Linear(12, 3)")
    assert run(job(swap)).failure.message.startswith("run.model: the job would go on")


def test_a_job_whose_listener_prunes_restarts_and_evaluates(run):
    statement = "from torch.nn.utils import prune\nprune.l1_unstructured(model.neck, 'weight', 0.2)"
    config = job(edits("on_epoch_start", statement))
    result = assert_plain_and_resumable(run, config, "shared")
    config |= {"operation": "evaluation", "init_from": {"job": "parent"}}
    scored = run(config, init_from=result.checkpoints[-1]).finished()
    assert scored.values("loss", "evaluation") == pytest.approx(result.values("loss", V)[-1:])
