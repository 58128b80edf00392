"""A table's time column orders the images, however its header and its cells are written."""

import datetime
import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from fitgap.api import inputs
from fitgap.config.params import DataConfig
from fitgap.data import sources
from fitgap.data.dataset import Dataset
from fitgap.data.sources.collection import natural_sorted
from fitgap.errors import UserError
from support import read, save

LABELS = ["cat", "dog", "cat", "dog"]
PIXELS = np.arange(12, dtype=np.uint8)[:, None, None] + np.eye(4, dtype=np.uint8)
DATES = ["2024-02-01", "2023-12-25", "2024-02-01", "2024-01-13"]
RANKS = [2, 0, 2, 1]


def write(columns, name="in/table.csv", folders=False):
    names = [f"{label}/{row}.png" if folders else f"{row}.png" for row, label in enumerate(LABELS)]
    for row, image_name in enumerate(names):
        save(PIXELS[row], f"in/{image_name}")
    table = pd.DataFrame({"path": names} | ({} if folders else {"label": LABELS}) | columns)
    {
        ".csv": lambda: table.to_csv(name, index=False),
        ".xlsx": lambda: table.to_excel(name, index=False),
        ".jsonl": lambda: table.to_json(name, orient="records", lines=True),
        ".parquet": lambda: table.set_index(list(columns)).to_parquet(name),
    }[Path(name).suffix]()
    return "in" if folders else name


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def ranks(dataset):
    """Return each image's place in time, in the order in which the images were written."""
    if dataset.times is None:
        return None
    times = dataset.times[np.argsort(dataset.inputs[:, 0, 1, 0])]
    distinct = sorted(set(times[~np.isnan(times)]))
    return [None if np.isnan(time) else distinct.index(time) for time in times]


@pytest.mark.parametrize(
    "cells",
    [
        "10|-1|10|9.5",
        "10,25|2,5|10,250|10",
        "1,234.5|17|1234.5|999",
        "2024-01-01T12:00Z|2024-01-01T13:00+05:00|2024-01-01 13:00+01:00|2024-01-01 09:00",
        "2024-01-01 12:00 UTC|2024-01-01 13:00 GMT+5|2024-01-01 12:00|2024-01-01 09:00",
        "2024:02:01 09:00:00|2023:12:25 10:00:00|2024:02:01 09:00:00|2024:02:01 08:59:59",
        "2024-02-01_10-15-30|2024-02-01_09-20-00|20240201_101530|2024/2/1 10:15",
        "01/02/2024|25/12/2023|1/2/2024|13/01/2024",
        "2/1/24 1:00 PM|12/25/23 9:00 AM|2/1/24 13:00|2/1/24 11:00 AM",
        "1/13/24 12:30 PM|1/13/24 12:30 AM|1/13/24 12:30|1/13/24 9:05:01.5 a.m.",
        "01.02.2024|25.12.2023|01.02.2024|13.01.2024",
        "03/01/2024|01/01/2024|03/01/2024|02/01/2024",
        "1022024|25122023|01022024|13012024",
        "02.2024|12.2023|02.2024|01.2024",
        "1 Feb 2024|Dec 25, 2023|01-Feb-24|Saturday, January 13th, 2024",
        "45323|2023-12-25|2024-02-01|2024-01-13",
    ],
)
def test_cells_are_ordered_as_people_mean_them(cells):
    assert ranks(read(write({"date": cells.split("|")}))) == RANKS


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ("01/02/2024|02/01/2024|03/01/2024|04/01/2024", "day first or month first"),
        ("24/01/20|24/02/05|24/01/25|24/03/01", "day first or year first"),
        ("1,234|999|1,500|17", "decimal point or with a decimal comma"),
        ("13/01/2024|14/01/2024|01/15/2024|16/01/2024", "'01/15/2024' for 2.png"),
        ("2024-01-01|2024-13-02 9:00|2024-01-03|2024-01-04", "'2024-13-02 9:00' for 1.png"),
        ("2024-01-01|2024-01-02|soon|2024-01-04", "'soon' for 2.png"),
        ("2024-01-01|2024-01-02|5 Jan|2024-01-04", "'5 Jan' for 2.png"),
    ],
)
@pytest.mark.parametrize("columns", [{}, {"time": "date"}])
def test_cells_with_two_readings_or_none_are_refused(cells, cause, columns):
    source = write({"date": cells.split("|")})
    with pytest.raises(UserError, match=cause):
        read(source, columns=columns)
    assert read(source, columns={"time": "none"}).times is None


def test_headers_are_recognised_only_if_they_say_when_an_image_was_taken():
    for header in ("Time (s)", "timestamp_utc", "Date/Time", "captured_at", "taken", "StudyDate"):
        dataset = read(write({header: DATES}))
        assert ranks(dataset) == RANKS
        assert f"The column {header} gives the order" in dataset.notes[-1]
        assert "from 2023-12-25 to 2024-02-01" in dataset.notes[-1]
    for columns in (
        {"exposure_time": [1, 2, 3, 4]},
        {"scan_time": [1, 2, 3, 4]},
        {"birth_date": DATES},
        {"created_at": DATES, "annotation_id": [1, 2, 3, 4], "lead_time": [1, 2, 3, 4]},
        {"time": ["day", "night", "night", "day"]},
        {"time": ["09:00", "10:00", "11:00", "12:00"]},
        {"date": DATES[:1] * 4},
        {"date": [""] * 4},
    ):
        assert read(write(columns)).times is None
    assert ranks(read(write({"created_at": DATES[::-1], "date_taken": DATES}))) == RANKS


def test_a_date_is_joined_with_its_time_of_day_and_gaps_are_unknown():
    clocks = ["10:00", "23:00", "9:00", ""]
    assert ranks(read(write({"Time": clocks, "Date": DATES}))) == [3, 0, 2, 1]
    dataset = read(write({"date": ["", "2024-01-02", "NA", "2024-01-01"]}))
    assert ranks(dataset) == [None, 1, None, 0]
    assert "empty for 2 images" in dataset.notes[-1]


def test_names_order_images_only_in_a_named_column():
    source = write({"batch": ["batch10", "batch2", "Batch 10", "batch9"]})
    assert read(source).times is None
    assert ranks(read(source, columns={"time": "batch"})) == RANKS
    with pytest.raises(UserError, match="'April' for 2"):
        read(write({"month": ["May", "June", "April", "May"]}), columns={"time": "month"})


def test_a_time_is_never_the_label_unasked():
    write({})
    for header in ("path,finding,taken\n", ""):
        rows = [f"{row}.png,{LABELS[row]},{DATES[row]}\n" for row in range(4)]
        Path("in/table.csv").write_text(header + "".join(rows))
        assert ranks(read("in")) == RANKS
        assert read("in").classes == read("in", columns={"time": "none"}).classes == ["cat", "dog"]
    Path("in/table.csv").write_text("path,taken\n0.png,1\n1.png,2\n2.png,1\n3.png,2\n")
    with pytest.raises(UserError, match="no column of the table is evidently the label"):
        read("in")
    Path("in/table.csv").write_text("path,date,fig\n0.png,1,0\n1.png,0,1\n")
    assert (read("in").classes, read("in").times) == (["date", "fig"], None)


def test_every_kind_of_table_gives_times():
    moments = list(map(datetime.datetime.fromisoformat, DATES))
    assert ranks(read(write({"date": moments}, "in/table.xlsx"))) == RANKS
    assert ranks(read(write({"date": moments}, "in/table.parquet"))) == RANKS
    day_first = [moment.strftime("%d/%m/%Y") for moment in moments]
    assert ranks(read(write({"date": day_first}, "in/table.jsonl"))) == RANKS
    table = {"image": list(map(png, PIXELS[:4])), "label": LABELS, "timestamp": moments}
    pd.DataFrame(table).to_parquet("images.parquet")
    dataset = read("images.parquet")
    dataset.save(Path("saved"))
    assert ranks(Dataset.load(Path("saved"))) == RANKS
    assert read("images.parquet", task="denoised").times.tolist() == dataset.times.tolist() * 2


def test_a_table_beside_class_folders_gives_times_and_is_fingerprinted():
    data = DataConfig(source=write({"date": DATES}, folders=True))
    before = sources.fingerprint(data)
    assert ranks(sources.read(data)) == RANKS
    write({"date": DATES[::-1]}, folders=True)
    assert sources.fingerprint(data) == sources.read(data).fingerprint != before
    write({"lot": ["c", "a", "c", "b"], "camera": list("xxyy")}, folders=True)
    assert ranks(read("in", columns={"time": "lot"})) == RANKS


def test_a_table_beside_a_manifest_gives_times():
    write({})
    pd.DataFrame({"path": [f"{row}.png" for row in range(4)], "date": DATES}).to_csv(
        "in/dates.csv", index=False
    )
    assert ranks(read("in")) == RANKS


def test_names_sort_in_the_order_of_a_source_that_has_no_files():
    labels = LABELS * 3
    np.savez("in.npz", x=PIXELS, y=labels)
    files = [{"bytes": png(image), "path": f"{99 - row}.png"} for row, image in enumerate(PIXELS)]
    pd.DataFrame({"image": files, "label": labels}).to_parquet("in.parquet")
    collection = inputs.collect(PIXELS, labels, None, None)
    from_python = inputs.read_dataset(collection, DataConfig(source="python"))
    for dataset in (read("in.npz"), read("in.parquet"), from_python):
        rows = [dataset.names.index(name) for name in natural_sorted(dataset.names)]
        assert dataset.inputs[rows, 0, 1, 0].tolist() == list(range(12))
    with pytest.raises(UserError, match="has no table"):
        read("in.npz", columns={"time": "date"})
