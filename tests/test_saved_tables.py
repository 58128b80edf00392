"""Tables and settings as people save and paste them are read rightly, or refused with the cause."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fitgap.config.params import DataConfig, RunConfig
from fitgap.errors import UserError
from support import read, save

ROWS = "0.png,0\n1.png,1\n2.png,0\n3.png,1\n"


@pytest.fixture(autouse=True)
def images(own_folders):
    for row in range(6):
        pixels = np.eye(4, dtype=np.uint8) + row
        save(pixels, f"{row}.png")
        save(pixels, f"in/{('cat', 'dog', 'fox')[row % 3]}/{row}.png")


def read_text(text, name="list.csv"):
    Path(name).write_text(text, "utf-8")
    return read(name)


def labels_by_name(dataset):
    return {
        name: dataset.classes[label]
        for name, label in zip(dataset.names, dataset.labels, strict=True)
    }


@pytest.mark.parametrize(
    "text",
    [
        f"```csv\npath,label\n{ROWS}```\n",
        f"path,label\n{ROWS}Total,2\n",
        "0.png,0E+00\n1.png,1.000000e+00\n2.png,0\n3.png,1.000000e+00\n",
    ],
)
def test_fences_totals_and_exponents_change_nothing(text):
    assert labels_by_name(read_text(text)) == {f"{row}.png": str(row % 2) for row in range(4)}


def test_wide_digits_are_times():
    dataset = read_text("path,label,time\n0.png,a,\uff11\uff10\n1.png,b,9\n")
    assert dict(zip(dataset.names, dataset.times, strict=True)) == {"0.png": 10, "1.png": 9}


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("list.csv", "", "the table is empty"),
        ("list.csv", "file_name,class\n", "no row names an image"),
        ("list.csv", f"path,label\n,(grade)\n{ROWS}", r"row 2 has no path, only \(grade\)"),
        ("list.csv", f"path,label\n{ROWS}4.png,about 1\n", r"about 1 could be .*4\.png"),
        ("list.csv", "path,a,b\n0.png,0,0\n1.png,2,1\n2.png,3,0\n", "a, b could each be the label"),
        ("list.jsonl", '{"path": "0.png", "label": 0}\n{"path": "1.png"}', "record 2 has no label"),
        ("list.jsonl", '{"path": "0.png"}\n{"path": "1.png",}', "record 2 is not a JSON object"),
    ],
)
def test_a_refusal_names_its_cause(name, text, cause):
    with pytest.raises(UserError, match=cause):
        read_text(text, name)


@pytest.mark.parametrize("name", ["list.csv", "list.txt"])
def test_a_broken_table_of_patients_is_not_passed_over(name):
    Path("in", name).write_text("Export of May\n\nfile,patient\n0.png,Doe, Jane\n1.png,Roe\n")
    with pytest.raises(UserError, match="row 4 has more cells"):
        read("in")
    assert not any("Nothing matches" in note for note in read("in", exclude=[f"/{name}"]).notes)


def test_a_correction_may_name_an_image_that_is_left_out_but_not_a_mistyped_one():
    keys = {"corrections": "fixed.xlsx", "classes": ["cat", "dog"]}

    def write(other):
        with pd.ExcelWriter("fixed.xlsx") as book:
            pd.DataFrame({"Notes": ["Checked in May"]}).to_excel(book, sheet_name="notes")
            pd.DataFrame({"path": ["cat/0.png", other], "label": "dog"}).to_excel(book)

    write("fox/2.png")
    assert labels_by_name(read("in", **keys))["cat/0.png"] == "dog"
    write("cat/33.png")
    with pytest.raises(UserError, match=r"cat/33\.png, which the source lacks"):
        read("in", **keys)


def test_pasted_names_in_params_equal_typed_ones():
    pasted = "cafe\u0301\u00a0noir"
    assert RunConfig(experiment=pasted).experiment == "café noir"
    assert DataConfig(source="in", positive=pasted).positive == "café noir"
