SOURCE = """
    import torch, transformers, trainshed

    class Line(torch.nn.Linear):
        def forward(self, x):
            return {"loss": (super().forward(x) - x).square().mean()}

    transformers.set_seed(0)
    model = Line(1, 1)
    args = transformers.TrainingArguments(
        "out",
        max_steps=5,
        save_steps=4,
        logging_steps=1,
        learning_rate=0.1,
        lr_scheduler_type="constant",
        use_cpu=True,
        report_to="none",
    )
    rows = [{"x": torch.tensor([n / 80])} for n in range(80)]
    callbacks = [trainshed.transformers.Callback()]
    transformers.Trainer(model, args, train_dataset=rows, callbacks=callbacks).train()
    trainshed.log("weight", model.weight)
"""


def test_only_the_trainers_own_saves_stay_behind_and_a_complete_run_trains_no_further(run):
    config = {"checkpoints": {"every_iterations": 3}}
    whole = run(SOURCE, config=config).finished()
    assert [saved.iteration for saved in whole.checkpoints] == [2, 3, 4]
    assert whole.weights["weight"].item() == whole.values("weight")[0]
    kept = sorted(folder.name for folder in (whole.folder / "artifacts" / "out").iterdir())
    assert kept == ["checkpoint-4", "checkpoint-5"]

    resumed = run(SOURCE, config=config, resume_from=whole.checkpoints[-1]).finished()
    assert resumed.values("weight") == whole.values("weight")
    assert not resumed.events("loss")
