"""What a column is taken for: dates, booleans, percentages and codes."""

import math
from datetime import UTC, datetime, timedelta, timezone

import pyarrow as pa
import pyarrow.parquet
import pytest
import torch

from tests.support.data import load, whole
from trainshed_core.errors import JobError

DAYS = [datetime(2023, 1, 2, tzinfo=UTC) + timedelta(days=17 * n) for n in range(30)]
MOMENTS = [day + timedelta(minutes=47 * n) for n, day in enumerate(DAYS)]


def column(cells):
    return "x,label\n" + "".join(f'"{cell}",{"ab"[n % 2]}\n' for n, cell in enumerate(cells))


@pytest.fixture
def inputs(tmp_path, table):
    """The model's inputs for a column's cells, or for `then` after training on those."""

    def run(cells, then=None, **options):
        if then is not None:
            options["validation"] = column(then)
        data = load(tmp_path, table(train=column(cells), **options))
        return whole(data.validation or data.train)[0]

    return run


def expected_for(moments):
    seconds = torch.tensor([moment.timestamp() for moment in moments], dtype=torch.float64)
    trend = (seconds - seconds.mean()) / seconds.std(correction=0)

    def wave(phase):
        return [math.sin(2 * math.pi * phase), math.cos(2 * math.pi * phase)]

    rows = []
    for moment, place in zip(moments, trend.tolist(), strict=True):
        month_days = ((moment.replace(day=28) + timedelta(4)).replace(day=1) - timedelta(1)).day
        rows.append([place, *(wave((moment.hour + moment.minute / 60) / 24) * (moments != DAYS))])
        rows[-1] += wave(moment.weekday() / 7)
        rows[-1] += wave((moment.day - 1) / month_days)
        rows[-1] += wave((moment.timetuple().tm_yday - 1) / (366 if moment.year == 2024 else 365))
    return torch.tensor(rows)


@pytest.mark.parametrize(
    "form",
    [
        *("%Y-%m-%d", "%Y/%-m/%-d", "%Y%m%d", "%d/%m/%Y", "%-m/%-d/%Y", "%d.%m.%Y", "%-m/%-d/%y"),
        *("%d.%m.%y", "%-d %b %Y", "%B %-d, %Y", "%d-%b-%y", "%A, %-dth %B %Y", "%d%b%Y"),
        "%Y-%m-%d 00:00:00",
    ],
)
def test_a_date_is_a_trend_and_places_in_the_calendar_however_it_is_spelt(inputs, form):
    torch.testing.assert_close(inputs([day.strftime(form) for day in DAYS]), expected_for(DAYS))


@pytest.mark.parametrize(
    ("form", "hours"),
    [
        *((form, 0) for form in ("%FT%T", "%F %H:%M", "%FT%T.000Z", "%F %T UTC", "%c")),
        *((form, 0) for form in ("%-m/%-d/%Y %-I:%M %p", "%d.%m.%Y, %H:%M:%S,000")),
        *((form, -7) for form in ("%FT%T%z", "%a, %d %b %Y %T %z", "%d/%m/%Y %H:%M GMT-07")),
    ],
)
def test_a_time_of_day_counts_in_utc(inputs, form, hours):
    zone = timezone(timedelta(hours=hours))
    cells = [moment.astimezone(zone).strftime(form) for moment in MOMENTS]
    torch.testing.assert_close(inputs(cells), expected_for(MOMENTS))


@pytest.mark.parametrize(("kind", "moments"), [(pa.date32(), DAYS), (None, MOMENTS)])
def test_parquet_dates_read_like_text(tmp_path, kind, moments):
    columns = {"x": pa.array(moments, kind), "label": ["a", "b"] * 15}
    pyarrow.parquet.write_table(pa.table(columns), tmp_path / "t.parquet")
    data = load(tmp_path, {"type": "table", "train": tmp_path / "t.parquet", "target": "label"})
    torch.testing.assert_close(whole(data.train)[0], expected_for(moments))


def test_later_days_go_on_along_the_trend_and_a_missing_one_is_zeros(inputs):
    found = inputs(["2024-03-01", "2024-03-03"], then=["5 March 2024", "NaT", ""])
    assert found.tolist() == [[3], [0], [0]]


def test_day_and_month_that_could_be_swapped_need_a_format(inputs):
    cells, iso = ["01/02/2024", "03/02/2024", "02/03/2024"], "2024-02-01 2024-02-03 2024-03-02"
    with pytest.raises(JobError, match=r'line 2: "01/02/2024" can be read as two.*data\.dates'):
        inputs(cells)
    assert torch.equal(inputs(cells, dates={"X": "%d/%m/%Y"}), inputs(iso.split()))
    assert torch.equal(inputs(cells, iso.split(), dates={"x": "%d/%m/%Y"}), inputs(iso.split()))
    with pytest.raises(JobError, match=r"data\.validation.*two dates"):
        inputs(iso.split(), then=cells)


def test_another_file_has_the_training_order_unless_it_shows_its_own(inputs):
    trained, expected = ["13/01/2024", "15/01/2024"], ["2024-02-01", "2024-01-20"]
    assert inputs(trained, ["01/02/2024"]).tolist() == [[18]]
    assert torch.equal(inputs(trained, ["02/01/2024", "01/20/2024"]), inputs(trained, expected))


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        (["2023-02-27", "2023-02-28", "2023-02-30"], {}, 'line 4: "2023-02-30" is not a date'),
        (["13/01/2024", "14/01/2024", "01/15/2024"], {}, 'line 4: "01/15/2024" is not a date'),
        (["01/02/2024", "01/15/2024"], {"dates": {"x": "%d/%m/%Y"}}, "line 3.*with the format"),
        (["10%", "20%", "0.3"], {}, 'line 4: "0.3" has no percent sign'),
        (["10", "20", "30%"], {}, 'line 4: "30%" has a percent sign'),
        (["10%", "20%"], {"then": ["0%", "15"]}, 'validation.*line 3: "15" has no percent sign'),
        (["1", "2"], {"then": ["true"]}, '"true" is not a number'),
        ([f"{n:04}" for n in range(40)], {}, r"leading zeros.*data\.numeric"),
    ],
)
def test_a_cell_that_is_unlike_its_column_is_refused(inputs, cells, options, message):
    with pytest.raises(JobError, match=message):
        inputs(cells, **options)


@pytest.mark.parametrize(
    "cells", [["v1.2.10", "v1.3.11"], ["2011-12", "2012-13"], ["May", "June"], ["10:30", "11:45"]]
)
def test_what_only_looks_a_little_like_dates_is_categories(inputs, cells):
    assert sorted(inputs(cells).tolist()) == [[0, 1], [1, 0]]


BOOLEANS = [("False", "True"), ("no", "YES"), ("N", "Y"), ("f", "t"), ("0", "1"), ("0.0", "1.0")]


@pytest.mark.parametrize("trained", BOOLEANS)
def test_booleans_mean_the_same_in_every_spelling(inputs, trained):
    for spelling in BOOLEANS[:-1]:
        assert torch.equal(inputs(trained, then=spelling), inputs(trained))


def test_spellings_of_a_boolean_may_be_mixed_and_may_be_the_target(tmp_path, table, inputs):
    assert inputs(["True", "false", "1", "no", "yes"])[:, 0].tolist() == [1, 0, 1, 0, 1]
    config = table(train="x,label\n1,True\n2,False\n", validation="x,label\n1,0\n2,1\n")
    assert whole(load(tmp_path, config).validation)[1].tolist() == [0, 1]


def test_percentages_are_fractions(tmp_path, table):
    config = table(train="x;label\n12,5 %;1%\n0;2%\n-2%;100%\n", scale_target=False)
    data = load(tmp_path, config)
    assert data.fitted["table"]["features"][0]["mean"] == pytest.approx(0.035)
    torch.testing.assert_close(whole(data.train)[1], torch.tensor([[0.01], [0.02], [1]]))


def test_codes_with_leading_zeros_are_categories_that_survive_a_spreadsheet(inputs):
    codes = ["02134", "94110", "10001", "02134"]
    assert inputs(codes, then=["94110", "2134"]).tolist() == [[0, 0, 1], [1, 0, 0]]
    assert inputs(["01", "03"], numeric=["x"]).tolist() == [[-1], [1]]
    assert inputs(["01", "03.0", "1", "3"]).tolist() == [[-1], [1], [-1], [1]]


def test_the_types_and_the_notes_are_printed_also_from_the_cache(tmp_path, table, capsys):
    train = "n,p,b,z,d,label\n1.5,1%,yes,01,13/01/2024,a\n2,2%,no,02,14/01/2024,b\n"
    config = table(train=train, validation=train.replace(",02,", ",03,"))
    for _ in ("parsed", "cached"):
        load(tmp_path, config)
        assert capsys.readouterr().out.splitlines() == [
            'data.train (train.csv): numbers: "n"; percentages: "p"; booleans: "b"; '
            'categories: "z"; dates, day first: "d"',
            'data.validation (validation.csv): column "z" has 1 cells with a category that no '
            'training row has, such as "03"; they count as empty',
        ]


def test_a_model_of_the_first_release_keeps_its_encoding(tmp_path, table):
    features = [
        {"type": "numbers", "name": "zip", "mean": 1000.0, "deviation": 2.0},
        {"type": "categories", "name": "day", "names": ["01/02/2024", "02/02/2024"]},
    ]
    targets = [{"type": "categories", "name": "label", "names": ["a", "b"]}]
    stored = {
        "features": features,
        "targets": targets,
        "separator": ",",
        "decimal": None,
        "ids": [],
    }
    config = table(train="zip,day,label\n01004,02/02/2024,a\n")
    assert whole(load(tmp_path, config, {"table": stored}).train)[0].tolist() == [[2, 0, 1]]
    with pytest.raises(JobError, match=r'data\.dates: the model was trained on "day" as categor'):
        load(tmp_path, config | {"dates": {"day": "%d/%m/%Y"}}, {"table": stored})


def test_one_run_names_every_faulty_column(tmp_path, table):
    rows = [f"{n}.5,{n},k{n},0{n % 9 + 1}/01/2024,{n % 3},{'ab'[n % 2]}" for n in range(30)]
    rows[3] = "oops,3 kg,k3,04/01/2024,1,"
    with pytest.raises(JobError) as refusal:
        load(tmp_path, table(train="\n".join(["id,mass,code,day,fine,label", *rows]), drop=["q"]))
    named = [line.split('"')[1] for line in str(refusal.value).splitlines()]
    assert named == ["q", "id", "mass", "code", "day", "label"]

    names = [f"c{n}" for n in range(40)]
    train = "\n".join([",".join([*names, "label"]), "2," * 40 + "a", "3," * 40 + "b"])
    validation = ",".join([*names[1:], "label"]) + "\n" + "x," * 39 + "c"
    with pytest.raises(JobError) as refusal:
        load(tmp_path, table(train=train, validation=validation))
    assert all(f'"{name}"' in str(refusal.value)[:4000] for name in [*names, "label"])


def serial(moment):
    return (moment - datetime(1899, 12, 30, tzinfo=UTC)) / timedelta(days=1)


def test_a_spreadsheets_day_counts_are_dates_where_the_config_or_the_model_says_so(inputs):
    counts = [round(serial(day)) for day in DAYS]
    with pytest.raises(JobError, match=r'line 2: "44928".*data\.numeric.*\{"x": serial\}'):
        inputs(counts)
    torch.testing.assert_close(inputs(counts, dates={"x": "serial"}), expected_for(DAYS))
    torch.testing.assert_close(inputs(counts, numeric=["x"]), expected_for(DAYS)[:, :1])
    typed = [str(serial(moment)).replace(".", ",") for moment in MOMENTS]
    torch.testing.assert_close(inputs(MOMENTS, then=typed), expected_for(MOMENTS))


@pytest.mark.parametrize(
    ("name", "cells", "kind"),
    [
        *((name, [21_000, 45_000.5], "dates") for name in ("Date", "birth_date", "OrderDate")),
        *((name, [21_000, 45_000.5], "numbers") for name in ("paid_to_date", "candidate")),
        ("date", [2023, 2024], "numbers"),
        ("salary", range(40_000, 50_000, 250), "numbers"),
        ("salary", range(30_001, 50_000, 333), "numbers"),
    ],
)
def test_numbers_in_the_range_of_day_counts_go_by_their_name(tmp_path, table, name, cells, kind):
    data = load(tmp_path, table(train=name + column(cells)[1:]))
    assert data.fitted["table"]["features"][0]["type"] == kind


@pytest.mark.parametrize("form", ["{}.", "{}\0", "\x1b[32m{}\x1b[0m", "\u200b{}"])
@pytest.mark.parametrize(("first", "second"), [("<=50K", ">50K"), ("no", "yes"), ("A", "B")])
def test_a_stray_mark_makes_no_new_class_or_category(tmp_path, table, form, first, second):
    def rows(*cells):
        return "x,label\n" + "".join(f"{cell},{cell}\n" for cell in cells)

    marked = form.format(first), form.format(second)
    data = load(tmp_path, table(train=rows(first, second) + rows(first, marked[1], second)[8:]))
    assert data.info.classes == (first, second)
    assert whole(data.train)[1].tolist() == [0, 1, 0, 1, 1]
    data = load(tmp_path, table(train=rows(first, second), validation=rows(*marked)))
    torch.testing.assert_close(whole(data.validation), whole(data.train))


def test_a_model_that_was_stored_with_a_stray_mark_keeps_both_names(tmp_path, table):
    config = table(train=column(["Inc", "Ltd"]))
    fitted = load(tmp_path, config).fitted
    fitted["table"]["features"][0]["names"] = ["Inc", "Inc."]
    data = load(tmp_path, table(train=column(["Inc.", "Inc"])), fitted)
    assert whole(data.train)[0].tolist() == [[0, 1], [1, 0]]
