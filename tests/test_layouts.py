"""Data as people publish them: each layout gives the clean labels, or the line that settles it."""

import io
import json
import re
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from fitgap.config.params import DataConfig
from fitgap.config.parsing import parse_yaml
from fitgap.data import images, sources
from fitgap.data.dataset import SPLITS, TRAIN
from fitgap.data.sources import containers
from fitgap.errors import UserError
from support import fashion, named_labels, read

SMALL = fashion(train=30, test=12, size=28)
WHOLE = named_labels(SMALL)
TRAINING = [row for row in WHOLE if row[2] == TRAIN]
UNSPLIT = sorted((key, label, TRAIN) for key, label, _ in WHOLE)
ROWS = pd.DataFrame(
    {
        "row": range(len(SMALL)),
        "label": np.array(SMALL.classes)[SMALL.labels],
        "split": np.array(SPLITS)[SMALL.source_splits],
    }
)


def write_images(train, test=None, pixels=SMALL.inputs):
    """Write each image under in/, at a path made from its row, label and split."""
    for record in ROWS.to_dict("records"):
        template = test if test and record["split"] == "test" else train
        path = Path("in", template.format(**record))
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[record["row"], ..., 0]).save(path)


def write_table(path, header, line, rows=ROWS):
    lines = [line.format(**record) for record in rows.to_dict("records")]
    if header:
        lines.insert(0, header)
    Path(path).write_text("\n".join(lines) + "\n")


def offered_keys(text):
    """Return the keys of each line of params.yaml in a message."""
    return [parse_yaml(line.encode()) for line in re.findall(r"(?m)^  (\w+: .*)", str(text))]


def keys_offered_on_refusal(source, monkeypatch):
    """Return the keys that are offered when a source is refused, without decoding an image."""
    with monkeypatch.context() as patch:
        patch.delattr(images, "read")
        with pytest.raises(UserError) as refused:
            read(source)
    return offered_keys(refused.value)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("train", "test", "expected", "note"),
    [
        ("a/b/{split}/{label}/{row}.png", None, WHOLE, "a/b/test/ holds the test split"),
        ("seg_{split}/seg_{split}/{label}/{row}.png", None, WHOLE, "seg_train/ holds the train"),
        ("TrainingSet/{label}/{row}.png", "test2017/images/{label}/{row}.png", WHOLE, "test2017"),
        ("{label}/{split}/{row}.png", None, WHOLE, "holds its own splits"),
        ("Images/{label}/{row}.png", None, UNSPLIT, "Images/ holds the classes"),
        (
            "train/{label}/{row}.png",
            "test/{row}.png",
            TRAINING,
            "test/ has no labels, so it is set",
        ),
        ("train/{label}/{row}.png", "test1/unknown/{row}.png", TRAINING, r"set aside \(12 images"),
        ("train/{label}/{row}.png", "seg_pred/seg_pred/{row}.png", TRAINING, "set aside"),
    ],
)
def test_folders_with_one_reading_are_read_with_a_note(train, test, expected, note, packed):
    write_images(train, test)
    Path("in/Annotations").mkdir()
    Path("in/Annotations/1.xml").touch()
    if train.startswith("{label}"):
        shutil.rmtree("in/Annotations")
    source = shutil.make_archive("packed", "zip", ".", "in") if packed else "in"
    dataset = read(source)
    assert named_labels(dataset) == expected
    assert re.search(note, " ".join(dataset.notes))
    assert dataset.fingerprint == sources.fingerprint(DataConfig(source=source))


@pytest.mark.parametrize(
    ("train", "test", "expected"),
    [
        ("{label}.{row}.png", None, UNSPLIT),
        ("{row}_{label}.png", None, UNSPLIT),
        ("train/{label} ({row}).png", "test1/{row}.png", TRAINING),
        ("{split}_images/{label}_{row}.png", None, WHOLE),
        ("train/{label}/{row}.png", "extra [1]/{row}.png", TRAINING),
        ("train/{label}/{row}.png", "train_more/{label}/{row}.png", TRAINING),
        ("{label}/{row}.png", "test/{row}.png", TRAINING),
    ],
)
def test_other_folders_are_refused_with_a_line_that_settles_them(
    train, test, expected, monkeypatch
):
    write_images(train, test)
    readings = []
    for keys in keys_offered_on_refusal("in", monkeypatch):
        try:
            readings.append(named_labels(read("in", **keys)))
        except UserError:
            assert "classes" in keys or "label" not in keys
    assert expected in readings


@pytest.mark.parametrize(
    ("header", "line", "expected"),
    [
        ("file_name,class", "all/{row:04}.png,{label}", UNSPLIT),
        ("Image ID;Category;Set", "{row:04};{label};{split}", WHOLE),
        ("id,target,width", "{row},{label},16", UNSPLIT),
        (",filename,label", "{row},{row:04}.PNG,{label}", UNSPLIT),
        ("photo,breed", "C:\\me\\all\\{row:04}.png,{label}", UNSPLIT),
        ("id,image,label", "9{row},{row:04}.png,{label}", UNSPLIT),
        ("", "all/{row:04}.png   {label}", UNSPLIT),
        ("", "{label},{row:04}.png,{split}", WHOLE),
        ("", "{row:04}\t{label}", UNSPLIT),
    ],
)
@pytest.mark.parametrize("source", ["in/list.csv", "in"])
def test_a_manifest_with_usual_or_evident_columns_is_read(header, line, expected, source):
    write_images("all/{row:04}.png")
    write_table("in/list.csv", header, line)
    assert named_labels(read(source)) == expected


@pytest.mark.parametrize("kind", ["xlsx", "jsonl", "parquet"])
def test_other_kinds_of_table_are_read_alike(kind):
    write_images("{row:04}.png")
    frame, path = ROWS.rename(columns={"row": "id", "split": "split"}), f"in/list.{kind}"
    if kind == "xlsx":
        with pd.ExcelWriter(path) as book:
            pd.DataFrame({"About": ["Our photos"]}).to_excel(book, sheet_name="Notes")
            frame.to_excel(book, sheet_name="Labels", startrow=2, index=False)
    elif kind == "jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        frame.to_parquet(path)
    assert named_labels(read(path)) == WHOLE


def test_each_splits_metadata_labels_it():
    write_images("{split}/{row}.png")
    for split, rows in ROWS.groupby("split"):
        write_table(f"in/{split}/metadata.csv", "file_name,label", "{row}.png,{label}", rows)
    assert named_labels(read("in")) == WHOLE


def test_a_competitions_download_is_read_without_its_test_images():
    write_images("{split}/{row}.png")
    shutil.copy("in/test/30.png", "in/test/3.png")
    write_table("in/train.csv", "id,label", "{row},{label}", ROWS[:30])
    write_table("in/test.csv", "id", "{row}", ROWS[30:])
    write_table("in/sample_submission.csv", "id,label", "{row},shirt", ROWS[30:])
    assert named_labels(read("in")) == named_labels(read("in/train.csv")) == TRAINING


@pytest.mark.parametrize(
    ("header", "line"),
    [("image,class,target", "{row}.png,{label},{split}"), ("", "{row}.png,{label},x{row}")],
)
def test_rival_columns_are_refused_with_a_line_for_each(header, line, monkeypatch):
    write_images("{row}.png")
    write_table("in/list.csv", header, line)
    first, _ = keys_offered_on_refusal("in/list.csv", monkeypatch)
    assert named_labels(read("in/list.csv", **first)) == UNSPLIT


def test_rival_files_and_rival_tables_are_refused_with_a_line_for_each(monkeypatch):
    write_images("photos/{row}.png")
    write_images("small/{row}.png", pixels=SMALL.inputs[:, :4])
    write_table("in/list.csv", "id,label", "{row},{label}")
    keys = keys_offered_on_refusal("in/list.csv", monkeypatch)[0]
    assert named_labels(read("in/list.csv", **keys)) == UNSPLIT
    shutil.rmtree("in/small")
    write_table("in/old.csv", "id,label", "{row},{split}")
    assert named_labels(read("in", **keys_offered_on_refusal("in", monkeypatch)[0])) == UNSPLIT


def test_a_missing_file_is_never_taken_for_its_namesake():
    write_images("{label}/{row}.png")
    write_table("in/list.csv", "image,label", "/old/{label}/{row}.png,{label}")
    next(Path("in").glob("*/0.png")).rename("in/0.png")
    with pytest.raises(UserError, match=r"/0\.png: No such file"):
        read("in/list.csv")


def test_class_folders_win_over_a_table_and_say_so():
    write_images("{label}/{row}.png")
    write_table("in/metadata.csv", "file_name,label", "{label}/{row}.png,{split}")
    dataset = read("in")
    assert named_labels(dataset) == UNSPLIT
    assert "metadata.csv is not read" in dataset.notes[0]


@pytest.mark.parametrize("labelled_test", [True, False])
def test_parquet_files_are_read_as_hugging_face_writes_them(labelled_test):
    def cell(row):
        file = io.BytesIO()
        Image.fromarray(SMALL.inputs[row, ..., 0]).save(file, "PNG")
        return {"bytes": file.getvalue(), "path": f"{row}.png" if row % 2 else None}

    metadata = {"info": {"features": {"label": {"names": SMALL.classes, "_type": "ClassLabel"}}}}
    Path("in/data").mkdir(parents=True)
    parts = {"train-0-of-2": range(20), "train-1-of-2": range(20, 30), "test-0-of-1": range(30, 42)}
    for name, rows in parts.items():
        labels = SMALL.labels[rows] if labelled_test or "train" in name else [-1] * len(rows)
        part = pa.table({"img": list(map(cell, rows)), "label": labels})
        part = part.replace_schema_metadata({"huggingface": json.dumps(metadata)})
        pq.write_table(part, f"in/data/{name}.parquet", row_group_size=7)
    dataset = read("in")
    assert named_labels(dataset) == (WHOLE if labelled_test else TRAINING)
    assert dataset.fingerprint == sources.fingerprint(DataConfig(source="in"))
    assert len(read("in/data/train-0-of-2.parquet")) == 20


@pytest.mark.parametrize(
    "keys",
    [
        {"exclude": "*.JPG"},
        {"exclude": ["thumbs/"]},
        {"exclude": ["*/thumbs/*"]},
        {"exclude": ["**/thumbs/**"]},
        {"include": ["*.png"]},
        {"include": ["/train", "test/**/*.png"], "exclude": ["thumbs"]},
    ],
)
def test_patterns_choose_the_files(keys):
    write_images("{split}/{label}/{row}.png")
    write_images("{split}/{label}/thumbs/{row}.jpg")
    assert named_labels(read("in", **keys)) == WHOLE


def test_a_pattern_that_matches_nothing_is_named():
    write_images("{label}/{row}.png")
    assert read("in", exclude=["*.pgn"]).notes == ["These patterns match no image: *.pgn."]


def test_links_back_into_the_source_are_not_followed():
    write_images("{label}/{row}.png")
    Path("in/shirt/up").symlink_to("..")
    Path("in/pullover/far").symlink_to(Path.cwd())
    Path("in/t-shirt").rename("elsewhere")
    Path("in/t-shirt").symlink_to(Path("elsewhere").resolve())
    Path("elsewhere/back").symlink_to(Path("in").resolve())
    dataset = read("in")
    assert named_labels(dataset) == UNSPLIT
    assert "pullover/far, shirt/up, t-shirt/back" in dataset.notes[0]


@pytest.mark.parametrize(
    "masks", ["{label}/{row}.bmp", "{label}/{row}_m.png", "{label}/masks/{row}.png", "gt/{row}.png"]
)
def test_masks_get_a_caution_with_the_line_that_leaves_them_out(masks):
    write_images("{label}/{row}.png")
    write_images(masks, pixels=(SMALL.inputs > 40).astype(np.uint8) * 255)
    (caution,) = read("in").cautions
    assert caution.text in sources.check(DataConfig(source="in"))
    clean = read("in", **offered_keys(caution.text)[0])
    assert (caution.kind, named_labels(clean), clean.cautions) == ("masks", UNSPLIT, [])


def test_inspecting_unpacks_an_archive_once_and_sets_its_masks_aside():
    write_images("{label}/{row}.png")
    write_images("{label}/{row}_m.png", pixels=(SMALL.inputs > 40).astype(np.uint8) * 255)
    data = DataConfig(source=shutil.make_archive("packed", "zip", ".", "in"))
    with mock.patch.object(containers, "unpack", wraps=containers.unpack) as unpack:
        inspection = sources.inspect(data)
    assert unpack.call_count == 1
    assert (inspection.masks.pattern, len(inspection.masks.entries)) == ("*_m.*", len(SMALL))
    assert sorted(entry.label for entry in inspection.entries) == sorted(ROWS.label)
    assert set(inspection.sizes) == {28}
    assert inspection.notes == sources.check(data)[:-1]


def test_inspecting_refuses_a_missing_file():
    write_images("{row}.png")
    write_table("in/list.csv", "path,label", "{row}.png,{label}")
    Path("in/5.png").unlink()
    with pytest.raises(UserError, match=r"5\.png: No such file"):
        sources.inspect(DataConfig(source="in/list.csv"))


def test_photos_of_masks_and_a_class_of_drawings_get_no_caution():
    write_images("mask/{row}.png", "no_mask/{row}.png")
    write_images("drawing/{row}.gif", pixels=(SMALL.inputs > 40).astype(np.uint8) * 255)
    assert read("in").cautions == []


def test_blank_images_are_named():
    write_images("{label}/{row}.png")
    Image.new("RGB", (28, 28), "red").save("in/shirt/empty.png")
    (caution,) = read("in").cautions
    assert (caution.kind, "shirt/empty.png" in caution.text) == ("blank", True)
