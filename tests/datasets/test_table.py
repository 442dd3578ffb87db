"""Tables, from files and from DataFrames."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from jaxgibbs import datasets, flow
from jaxgibbs._core import _memory
from jaxgibbs.cli import app

RNG = np.random.default_rng(0)
WINE = pd.DataFrame(
    {
        "alcohol": RNG.normal(11, 1, 30).round(2),
        "colour": RNG.choice(["red", "None", "NA"], 30),
        "oaked": RNG.random(30) < 0.5,
        "quality": np.repeat([3, 9, 10], [19, 10, 1]),
    }
)
TEXT = WINE.to_csv(index=False, lineterminator="\n")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(table=WINE, **options):
    if isinstance(table, str | bytes):
        Path("wine.csv").write_bytes(table.encode() if isinstance(table, str) else table)
        table = "wine.csv"
    return datasets.from_table(table, **{"label": "quality"} | options)


def with_cell(column, value, row=4):
    table = WINE.astype({column: object})
    table.loc[row, column] = value
    return table.to_csv(index=False)


def test_both_splits_are_encoded_by_the_training_rows():
    train, test = read()
    assert train.features == ["alcohol", "colour=NA", "colour=None", "colour=red", "oaked"]
    seen = WINE[["alcohol", "oaked"]].to_numpy(float)[train.rows]
    for split in (train, test):
        rows = WINE.iloc[split.rows]
        numbers = (rows[["alcohol", "oaked"]].to_numpy(float) - seen.mean(0)) / seen.std(0)
        np.testing.assert_allclose(split.x[:, [0, 4]], numbers, rtol=1e-6)
        np.testing.assert_array_equal(split.x[:, 1:4], pd.get_dummies(WINE.colour).iloc[split.rows])
        assert split.classes[split.y].tolist() == rows.quality.tolist()
    assert (train.x.dtype, train.y.dtype) == (np.float32, np.int32)
    assert train.classes.tolist() == [3, 9, 10]


def test_the_split_keeps_each_class_and_depends_only_on_the_seed():
    train, test = read()
    assert (np.bincount(train.y).tolist(), np.bincount(test.y).tolist()) == ([15, 8, 1], [4, 2])
    assert sorted([*train.rows, *test.rows]) == list(range(30))
    order = np.random.RandomState(0).permutation(30)
    assert set(test.rows) == {*order[order < 19][:4], *order[(order >= 19) & (order < 29)][:2]}
    assert set(read(seed=1)[1].rows) != set(test.rows)
    assert np.bincount(read(test=0.99)[0].y).tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("table", "options"),
    [
        ("\ufeff" + TEXT.replace("\n", "\r\n"), {}),
        ("quality\nWines; 2024\n\n" + TEXT.replace(",", ";"), {}),
        ('"Two\nlines",,,\n' + TEXT.replace("\n", "\n\n,,,\n"), {}),
        (TEXT.replace(",", "\t").replace("\n", "\t\n"), {}),
        (TEXT.replace(",", " | ").replace("True", "TRUE"), {}),
        (WINE.to_csv(index=False, sep=";", decimal=","), {"decimal": ","}),
        (WINE.to_csv(), {"drop": "Unnamed: 0"}),
        (WINE.convert_dtypes().set_axis([7] * 30), {}),
        (WINE.astype({"colour": "category", "quality": "category", "alcohol": object}), {}),
    ],
    ids=range(9),
)
def test_other_forms_give_the_same(table, options):
    for found, expected in zip(read(table, **options), read(), strict=True):
        np.testing.assert_equal([*found, found.classes], [*expected, expected.classes])


REFUSED = [
    (with_cell("alcohol", "11.2x"), "Row 6 of wine.csv has '11.2x' in column 'alcohol'"),
    (with_cell("alcohol", "?"), "Row 6 .* missing.*missing='fill'"),
    (with_cell("alcohol", "1e999"), "too large"),
    (WINE.assign(nanoseconds=17 * 10**17 + np.arange(30)), "Subtract the smallest"),
    (with_cell("quality", ""), "Row 6 .* empty cell in column 'quality'.*missing='drop'"),
    (with_cell("colour", "Red.", 29), r"'Red.' .* but row \d+ has 'red'"),
    (with_cell("colour", "7"), "most cells are text"),
    (with_cell("colour", "Total", 29), "Row 31 has 'Total'"),
    (WINE.to_csv(index=False, sep=";", decimal=","), "decimal comma, pass decimal=','"),
    (WINE.assign(price=["987", "1.234"] * 15), "may separate thousands"),
    (WINE.assign(share=["5%", "7%"] * 15), "without units"),
    (WINE.assign(zip=["01234", "90210"] * 15), "leading zero"),
    (WINE.assign(day=pd.Timestamp("2024-01-02")), "is a date"),
    (WINE.iloc[::-4].to_csv(), r"to_csv.*drop=\['Unnamed: 0'\] \(--drop 'Unnamed: 0'\)"),
    (WINE.assign(number=RNG.permutation(30)), "'number' .* like an ID"),
    (WINE.assign(number=np.arange(30) ** 2), "'number' .* like an ID"),
    (WINE.assign(name=[f"wine {n}" for n in range(30)]), "30 different values"),
    (WINE.assign(quality=WINE.alcohol), r"fractions.*numeric=\['quality'\]"),
    (WINE.assign(quality=np.arange(30) * 1000), "may be continuous"),
    (WINE.assign(quality=["good", "NA"] * 15), "If it names a class"),
    (WINE.assign(quality=1), "one class"),
    (WINE.assign(notes=np.nan), "no row has a value"),
    (WINE[["quality"]], "no column to learn from"),
    (WINE.iloc[18:20], "too few"),
    (TEXT.replace("oaked", "alcohol"), "Several columns .* 'alcohol'"),
    (TEXT.replace("quality", "Quality"), "no column 'quality' among .*'Quality'"),
    ("a,b\n1,x\n2,quality\n3,x\n", "row 1 looks like the header"),
    ("Title\n" + TEXT + "1,red,3\n", "4 cells, but row 33 has 3"),
    (TEXT + TEXT, "Row 32 repeats the header"),
    (TEXT.encode("utf-16"), "not UTF-8"),
    ("\n", "is empty"),
    ("a,quality\n", "no rows"),
]


@pytest.mark.parametrize(("table", "message"), REFUSED, ids=range(len(REFUSED)))
def test_what_is_unclear_is_refused(table, message):
    with pytest.raises(ValueError, match=message):
        read(table)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"drop": ["color"]}, "no column 'color'"),
        ({"drop": ["quality"]}, "two roles"),
        ({"numeric": ["colour"]}, "not a plain number"),
        ({"test": 20}, "test must be"),
        ({"missing": "mean"}, "missing must be"),
        ({"test": WINE.assign(quality=4)}, r"test DataFrame has '4' .* only \[3, 9, 10\]"),
        ({"test": WINE.assign(colour="RED")}, "'RED'.*missing='fill'"),
        ({"test": WINE.drop(columns="oaked")}, "no column 'oaked' in the test"),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        read(**options)


def test_a_test_table_and_new_rows_get_the_training_encoding():
    other = WINE.iloc[:5, ::-1]
    other.to_csv("test.csv", sep=";")
    train, test = read(test="test.csv")
    np.testing.assert_equal(tuple(test), (train.x[:5], train.y[:5]))
    restored = pickle.loads(pickle.dumps(train))
    np.testing.assert_array_equal(restored.encode(other.drop(columns="quality")), test.x)
    with pytest.raises(ValueError, match=r"Row 5 of the new DataFrame .* missing"):
        train.encode(other.reindex(range(6)))
    with pytest.raises(ValueError, match="'rosé'"):
        train.encode(other.assign(colour="rosé"))


def test_what_varies_only_in_the_test_rows_gives_zeros():
    held = WINE.index.isin(read()[1].rows)
    train, test = read(
        WINE.assign(alcohol=np.where(held, 1e6, 0.1), colour=WINE.colour.mask(held, "pink"))
    )
    assert not train.x[:, 0].any()
    assert not test.x[:, :4].any()
    assert train.encoding["columns"]["colour"]["unseen"] == ["pink"]


def test_missing_values_are_dropped_or_filled():
    text = "a,b,quality\n1,x,u\nNA,x,v\n3,,v\n8,y,?\n5,y,v\n7,y,u\n"
    train, test = read(text, missing="drop", test=None)
    assert (train.rows.tolist(), train.encoding["rows_left_out"], test) == ([0, 4, 5], 3, None)
    train, _ = read(text, missing="fill", test=None)
    np.testing.assert_allclose(train.x[:, 0], np.array([-3, 0, -1, 1, 3]) / 5**0.5, rtol=1e-6)
    assert train.x[:, 1:].tolist() == [[1, 0], [1, 0], [0, 0], [0, 1], [0, 1]]


def test_a_label_can_be_either_targets_or_classes():
    train, test = read(numeric=["quality"])
    assert (train.classes, len(test.y), train.y.dtype) == (None, 6, float)
    assert train.y.tolist() == WINE.quality[train.rows].tolist()
    for labels in (["007", "7"], ["1.1", "1.10"], ["EU", "NA"], [2.5, 10.5], [False, True]):
        text = WINE.assign(quality=labels * 15).to_csv(index=False)
        assert repr(read(text, categorical=["quality"])[0].classes.tolist()) == repr(labels)


def test_time_stamps_keep_their_digits():
    seconds = 1_700_000_000 + np.arange(30)
    table = WINE[["quality"]].assign(stamp=seconds, time=pd.to_datetime(seconds, unit="s"))
    expected = (np.arange(30) - 14.5) / np.sqrt((30**2 - 1) / 12)
    for form in (table, table.to_csv(index=False)):
        train, _ = read(form, numeric=["stamp", "time"], test=None)
        np.testing.assert_allclose(train.x.T, [expected, expected], rtol=1e-6)


def test_a_table_too_large_once_encoded_is_refused(monkeypatch):
    monkeypatch.setattr(_memory, "usable_bytes", lambda device=None: 1000)
    read()
    with pytest.raises(MemoryError, match="Drop the column 'alcohol'"):
        read(categorical=["alcohol"])


def test_the_command_records_the_encoding(monkeypatch):
    monkeypatch.setattr("jaxgibbs.cli._output.write_figure", lambda *_, **__: None)
    train, _ = read(with_cell("alcohol", ""), drop=["oaked"], missing="drop", test=0.3)
    line = "flow --data wine.csv --widths 3 --epochs 0 --seeds 1 -q -o out"
    assert "--label COLUMN" in CliRunner().invoke(app, line).stderr
    outcome = CliRunner().invoke(
        app, f"{line} --label quality --drop oaked --missing drop --test 0.3"
    )
    assert "4 features, from alcohol, colour (3 categories)" in outcome.stdout
    assert "missing values: 1" in outcome.stdout
    settings = json.loads(flow.load("out.nc").attrs["settings"])
    assert (settings["encoding"], settings["classes"]) == (train.encoding, [3, 9, 10])
