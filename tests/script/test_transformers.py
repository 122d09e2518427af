SOURCE = """
    import torch, transformers, trainshed

    class Line(torch.nn.Linear):
        def forward(self, x, return_loss=True):
            return {"loss": (super().forward(x) - x).square().mean()}

    transformers.set_seed(0)
    model = Line(1, 1)
    args = transformers.TrainingArguments(
        "out",
        save_steps=4,
        logging_steps=1,
        lr_scheduler_type="constant",
        use_cpu=True,
        report_to="none",
        **OPTIONS,
    )
    rows = [{"x": torch.tensor([n / 80])} for n in range(80)]
    callbacks = [trainshed.transformers.Callback()]
    trainer = transformers.Trainer(model, args, None, rows, rows[:8], callbacks=callbacks)
    trainer.train()
    trainshed.log("weight", model.weight)
"""


def test_only_the_trainers_own_saves_stay_behind_and_a_complete_run_trains_no_further(run):
    config = {"checkpoints": {"every_iterations": 3}}
    source = SOURCE.replace("OPTIONS", "dict(max_steps=5, learning_rate=0.1)")
    whole = run(source, config=config).finished()
    assert [saved.iteration for saved in whole.checkpoints] == [2, 3, 4]
    assert whole.weights["weight"].item() == whole.values("weight")[0]
    kept = sorted(folder.name for folder in (whole.folder / "artifacts" / "out").iterdir())
    assert kept == ["checkpoint-4", "checkpoint-5"]

    resumed = run(source, config=config, resume_from=whole.checkpoints[-1]).finished()
    assert resumed.values("weight") == whole.values("weight")
    assert not resumed.events("loss")


def test_the_best_model_is_loaded_and_its_evaluation_stays_out_of_the_result(run):
    options = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    options |= {"max_steps": 4, "optim": "sgd", "learning_rate": 3, "max_grad_norm": 0}  # Diverges.
    source = SOURCE.replace("OPTIONS", repr(options)) + "    trainer.evaluate()"
    result = run(source, config={"checkpoints": {"every_iterations": 1}}).finished()
    first, *later = result.values("loss", "training_validation")
    assert len(later) == 3
    assert result.values("loss", "evaluation") == [first]
    assert first < min(later)
