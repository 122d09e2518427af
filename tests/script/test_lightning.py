import pytest

SOURCE = """
    import lightning as L, shutil, torch, trainshed
    from torch.utils.data import DataLoader

    class Rows(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(torch.arange(12.0).view(12, 1))

    class Stateful:
        done = 0

        def __len__(self):
            return 4

        def __iter__(self):
            self.done %= 4
            while self.done < 4:
                self.done += 1
                yield torch.full((3, 1), float(self.done))

        def state_dict(self):
            return {"done": self.done}

        def load_state_dict(self, state):
            self.done = state["done"]

    class Line(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Dropout(0.3), torch.nn.Linear(1, 1))

        def training_step(self, x):
            loss = (self.layers(x) - x).square().mean()
            self.log("both", loss, on_step=True, on_epoch=True)
            if self.global_step % 2:
                self.log("sometimes", self.trainer.optimizers[0].param_groups[0]["lr"])
            return loss

        def validation_step(self, x):
            self.log("score", self.current_epoch)

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.1)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "score"}

    L.seed_everything(0)
    rows = torch.arange(12.0).view(12, 1)
    if folder := trainshed.restored():  # As the service puts a job's artifacts back.
        shutil.copytree(folder.parent / "artifacts" / "saved", "saved")
    saver = L.pytorch.callbacks.ModelCheckpoint("saved", monitor="score")
    trainer = L.Trainer(
        max_epochs=3,
        accumulate_grad_batches=ACCUMULATE,
        accelerator="cpu",
        enable_progress_bar=False,
        logger=False,
        callbacks=[trainshed.lightning.Callback(), saver],
    )
    trainer.fit(Line(), LOADER, DataLoader(rows, 12))
    trainshed.log("best", saver.best_model_score)
    trainer.validate(Line(), DataLoader(rows, 12), ckpt_path="best", verbose=False)
"""


@pytest.mark.parametrize(
    ("loader", "accumulate", "resumed_at"),
    [
        ("DataLoader(rows, 3, shuffle=True)", 1, (2, 3, 5)),
        ("DataLoader(Rows(), 2)", 3, (2,)),
        ("Stateful()", 1, (3, 5)),
    ],
)
def test_a_resumed_fit_goes_on_as_if_it_had_never_stopped(run, loader, accumulate, resumed_at):
    source = SOURCE.replace("LOADER", loader).replace("ACCUMULATE", str(accumulate))
    config = {"checkpoints": {"every_iterations": 1}}
    whole = run(source, config=config).finished()
    per_epoch = 4 if accumulate == 1 else 2
    assert {saved.iteration for saved in whole.checkpoints} == set(range(3 * per_epoch))
    assert whole.values("loss") == pytest.approx(whole.values("both"))
    assert len(whole.values("both_epoch")) == len(whole.values("score", "training_validation")) == 3
    assert (whole.values("best"), len(whole.values("score", "evaluation"))) == ([0], 1)
    assert all(event.at.iteration % 2 for event in whole.events("sometimes"))

    def seen(events):
        # Lightning's own mean of an epoch is not whole after a restart within it.
        return [(e.name, e.at.iteration, e.value) for e in events if e.name != "both_epoch"]

    for saved in (each for each in whole.checkpoints if each.iteration in resumed_at):
        resumed = run(source, config=config, resume_from=saved).finished()
        assert seen(resumed.events_of(0)) == seen(whole.events_of(0)[saved.parts[0].events :])
