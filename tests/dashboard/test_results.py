"""Finding the winner: in the list, in Compare and on a job's page."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.api import SCRIPT
from tests.support.events import Logged
from tests.support.sweeps import JOB
from trainshed_core.at import Operation

VALIDATION = Operation.TRAINING_VALIDATION


def stopped_early(api, name, accuracies, updates=10, **changes):
    """A finished job with an epoch for each accuracy, whose model is that of the best one."""
    best = {"best": {"metric": "accuracy"}}
    job = api.start(api.submit(**JOB | {"epochs": 9}, name=name, checkpoints=best, **changes))
    for epoch, accuracy in enumerate(accuracies):
        end, metrics = (epoch + 1) * updates - 1, {"accuracy": accuracy, "loss": 1 - accuracy}
        job.log(Logged(i, epoch=epoch) for i in range(epoch * updates, end + 1))
        job.log([Logged(end, name="epoch_loss", epoch=epoch)])
        job.log(Logged(end, v, 1, k, VALIDATION, epoch) for k, v in metrics.items())
        is_best = accuracy == max(accuracies[: epoch + 1])
        job.checkpoint(end, best=is_best, metrics=metrics, epoch=epoch)
        job.progress(end, total=9 * updates, epoch=epoch)
    job.finish("stopped early")
    return job


@pytest.fixture(scope="module")
def rivals(api):
    """The first has the best model, and the worst last validation."""
    return [
        stopped_early(api, "rival", [0.5, 0.9, 0.2], batch_size=8),
        stopped_early(api, "rival", [0.6, 0.7], updates=5, batch_size=16),
        stopped_early(api, "rival-c", [0.8], batch_size=32),
    ]


def test_the_list_shows_results_marks_the_best_and_sorts_on_the_server(tab, rivals):
    tab.open("/?search=rival")
    accuracies = tab.column("Jobs", "accuracy")
    expect(accuracies).to_have_text(["0.8000", "0.7000", "best: 0.9000"])
    expect(tab.column("Jobs", "Job")).to_contain_text(["stopped early"] * 3)
    tab.button("accuracy").click()
    expect(accuracies).to_have_text(["best: 0.9000", "0.8000", "0.7000"])
    assert "sort=-result.accuracy" in tab.page.url
    tab.button("accuracy").click()
    expect(accuracies).to_have_text(["0.7000", "0.8000", "best: 0.9000"])
    tab.button("loss").click()  # The lowest comes first.
    expect(accuracies).to_have_text(["best: 0.9000", "0.8000", "0.7000"])


def test_chosen_columns_hold_config_values_and_are_remembered(tab, rivals):
    tab.open("/?search=rival")
    expect(tab.link("rival-c")).to_be_visible()
    tab.button("Columns").click()
    differing = tab.page.get_by_role("group", name="Settings that differ")
    expect(differing.locator("label")).to_have_text(["batch_size"])
    differing.get_by_label("batch_size").check()
    tab.page.get_by_role("dialog").get_by_label("Progress").uncheck()
    tab.button("Show these").click()
    expect(tab.page).to_have_url(re.compile("column=config.batch_size"))
    tab.open("/?search=rival")
    expect(tab.column("Jobs", "batch_size")).to_have_text(["32", "16", "8"])
    expect(tab.page.get_by_role("columnheader", name="Progress")).to_have_count(0)
    tab.button("Columns").click()
    tab.button("Reset").click()
    expect(tab.page.get_by_role("columnheader", name="Progress")).to_be_visible()


def test_all_are_compared_and_jobs_of_one_name_are_told_apart(tab, rivals):
    tab.open("/?search=rival")
    tab.page.get_by_label("Select all").check()
    tab.link("Compare").click()
    expect(tab.column("Compared jobs", "accuracy")).to_have_text(
        ["0.8000", "0.7000", "best: 0.9000"]
    )
    tab.button("accuracy").click()
    first, second, _ = (job.id for job in rivals)
    titles = [f"rival{first}", "rival-c", f"rival{second}"]
    expect(tab.column("Compared jobs", "Job")).to_have_text(titles)
    tab.chart("loss").scroll_into_view_if_needed()
    legend = tab.chart("loss").locator(".legend button")
    expect(legend).to_have_text(["rival-c", f"rival {second}", f"rival {first}"])


def test_compare_counts_in_epochs_samples_and_seconds(tab, api, rivals):
    script = api.start(api.submit(name="my-script", **SCRIPT))
    script.log_losses([1.0, 2.0])
    tab.open(f"/compare?job={rivals[0].id}&job={rivals[1].id}&job={script.id}&series=loss")
    tab.chart("loss").scroll_into_view_if_needed()

    def ends():
        return [line["x"][-1] for line in tab.lines("loss")]

    tab.until(lambda: ends() == [29, 9, 1])
    for label, expected in [("Time", [0.029, 0.009, 0.001]), ("Samples", [240, 160])]:
        tab.page.get_by_label("X axis").select_option(label)
        tab.until(lambda expected=expected: ends() == pytest.approx(expected))
    expect(tab.page.get_by_text("with no samples: my-script")).to_be_visible()
    tab.page.get_by_label("X axis").select_option("Epochs done")
    tab.until(lambda: ends() == [3, 2])
    tab.page.get_by_label("To epoch").fill("1")
    tab.page.keyboard.press("Enter")
    tab.until(lambda: [len(line["x"]) for line in tab.lines("loss")] == [10, 5])
    tab.page.reload()
    tab.chart("loss").scroll_into_view_if_needed()
    tab.until(lambda: ends() == [1, 1])


def test_an_axis_that_no_compared_job_has_draws_nothing_and_can_be_left(tab, api):
    script = api.start(api.submit(**SCRIPT))
    script.log_losses([1.0, 2.0])
    tab.open(f"/compare?job={script.id}&x=samples")
    expect(tab.page.get_by_text("Choose another x axis")).to_be_visible()
    expect(tab.chart("loss")).to_have_count(0)
    tab.page.get_by_label("X axis").select_option("Iterations")
    assert tab.until(lambda: tab.lines("loss"))[0]["y"] == [1, 2]


def test_a_compared_job_that_is_deleted_elsewhere_leaves_the_others(tab, api, rivals):
    doomed = stopped_early(api, "doomed", [0.1])
    tab.open(f"/compare?job={rivals[0].id}&job={doomed.id}")
    tab.until(lambda: len(tab.lines("loss")) == 2)
    api.http.delete(doomed.path)
    tab.page.get_by_label("To iteration").fill("5")
    tab.page.keyboard.press("Enter")
    expect(tab.page.get_by_text(f"There is no job {doomed.id}")).to_be_visible()
    tab.until(lambda: [line["x"][-1] for line in tab.lines("loss")] == [5])
    expect(tab.chart("loss").locator(".note")).to_be_empty()
    tab.tolerate("404")


def test_the_header_and_epochs_show_the_model_and_count_alike(tab, rivals):
    tab.open(f"/jobs/{rivals[0].id}/epochs")
    expect(tab.stat("validation accuracy")).to_have_text("0.9000")
    expect(tab.stat("best iteration")).to_have_text("19")
    expect(tab.stat("epoch")).to_have_text("2 of 0–8")  # noqa: RUF001
    expect(tab.column("Epochs", "Epoch")).to_have_text(["2", "1best model", "0"])
    expect(tab.column("Epochs", "validation accuracy")).to_have_text(
        ["0.2000", "best: 0.9000", "0.5000"]
    )
    tab.link("Files").click()
    expect(tab.column("Checkpoints", "Iteration")).to_have_text(["29", "19bestmodel", "9"])


def test_epochs_hides_no_column(tab, api):
    job = api.start()
    job.log(Logged(0, name=f"f1/{number}", operation=VALIDATION) for number in range(40))
    tab.open(f"/jobs/{job.id}/epochs")
    expect(tab.page.get_by_role("columnheader")).to_have_count(41)
