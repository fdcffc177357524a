"""Annotation tables, read through the layout detection that the commands use."""

import csv
import json
from pathlib import Path

import pytest
from helpers import write_image
from hypothesis import given, settings
from hypothesis import strategies as st

from dakb_cli import main
from dakb_mm.datasets.custom.own_images import read_image_table
from dakb_mm.utils.errors import UserError

# Each image's number, class and split.
IMAGES = [(n, ("gull", "wren")[n % 2], "train" if n < 5 else "test") for n in range(1, 9)]
LABELLED = {number: (name, split) for number, name, split in IMAGES}
TEST_UNLABELLED = {n: (name, split) if split == "train" else None for n, name, split in IMAGES}
NO_SPLITS = {number: (name, "train") for number, name, _ in IMAGES}


def fill_pattern(pattern, number, name, split):
    """An image's number is ``n``, or ``k`` within its split ``s``. Its class is ``c``."""
    flags = {"gull": int(name == "gull"), "wren": int(name == "wren"), "t": int(split == "train")}
    return pattern.format(n=number, k=(number - 1) % 4, c=name, s=split, **flags)


def create_layout(root, images, tables):
    """``tables`` maps a file's name to its header, its rows' pattern, and its split if any."""
    numbers = {}
    for image in IMAGES:
        path = root / fill_pattern(images[image[2]] if isinstance(images, dict) else images, *image)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()  # The readers open no image.
        numbers[str(path)] = image[0]
    for name, (header, row, *only_split) in tables.items():
        rows = [
            fill_pattern(row, *image) for image in IMAGES if row and only_split in ([], [image[2]])
        ]
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("\n".join([header, *rows]).lstrip("\n") + "\n", encoding="utf-8")
    return numbers


def read_labels(root, numbers, label_column=None):
    rows = read_image_table(root, label_column).rows
    return {numbers[row.name]: row.label and (row.label, row.split) for row in rows}


def make_split_tables(name, header, row):
    return {name.format(split): (header, row, split) for split in ("train", "test")}


@pytest.mark.parametrize(
    ("header", "row", "expected"),
    [
        ("class id,filepaths,labels,data set", "{wren},img/{n}.jpg,{c},{s}", LABELLED),
        ("Foto;Vogel;Teil", "img/{n}.jpg;{c};{s}", LABELLED),
        ("", "{n}.jpg,{c},{s}", LABELLED),
        ("", "{c}\t{n}.jpg", NO_SPLITS),
        ("", "img/{n}.jpg {c} {s}", LABELLED),
        ("", "{n} {c}", NO_SPLITS),
        ("Birds, 2024\n\nid,species,notes,width", "{n},{c},seen {k},6{k}", NO_SPLITS),
        ("Image,Id", "{n}.jpg,{c}", NO_SPLITS),
        (",id,breed", "{k},00{n},{c}", NO_SPLITS),
        ("id,url,kind", "{n},http://example.org/x{n}.jpg,{c}", NO_SPLITS),
        ("file,species,species_no,size", "{n}.JPG,{c},{wren},1.{k}5", NO_SPLITS),
        ("path,label", "C:\\Users\\me\\img\\{n}.jpg,{c}", NO_SPLITS),
        ("path,label,is_training_image", "img/{n}.jpg,{c},{t}", LABELLED),
        ("path,species,train", "img/{n}.jpg,{c},{t}", LABELLED),
        ("path,label,Picked for training?", "img/{n}.jpg,{c},{t}", LABELLED),
        ("path,label,part", "img/{n}.jpg,{c},seg_{s}", LABELLED),
        ("path,label,Usage", "img/{n}.jpg,{c},{s}ing", LABELLED),
        ("path,label,group", "img/{n}.jpg,{c},{s}", LABELLED),
        ("path,label,status,valid", "img/{n}.jpg,{c},valid,yes", NO_SPLITS),
        ("path,category,label,species", "img/{n}.jpg,bird,{c},x{k}", NO_SPLITS),
        ("image,gull,wren,UNK,set", "{n},{gull}.0,{wren}.0,0.0,{s}", LABELLED),
        ("image,gull,wren,is_train", "{n},{gull},{wren},{t}", LABELLED),
        ("path,label,note", 'img/{n}.jpg,{c},"two\nlines, 5"" long"', NO_SPLITS),
    ],
)
def test_columns_are_detected_by_name_and_content(tmp_path, header, row, expected):
    numbers = create_layout(tmp_path, "img/{n}.jpg", {"birds.csv": (header, row)})
    assert (
        read_labels(tmp_path, numbers) == read_labels(tmp_path / "birds.csv", numbers) == expected
    )


TRAIN = {"train.csv": ("id,label,site", "{k},{c},s{k}", "train")}
SUBMISSION = {"sample_submission.csv": ("id,label", "{k},gull", "test")}
CLASS_LISTS = {"classes.txt": ("gull\nwren", ""), "names.csv": ("id,class\n0,gull\n1,wren", "")}
TRAIN_CLASS_DIRECTORIES = {"train": "train/{c}/{n}.jpg", "test": "test/{n}.jpg"}
LAYOUTS = {
    "competition": ("{s}_images/{k}.jpg", TRAIN | SUBMISSION | CLASS_LISTS, TEST_UNLABELLED),
    "test table without labels": (
        "{s}/{s}/{k}.png",
        TRAIN | {"test.csv": ("id,site", "{k},s{wren}", "test")},
        TEST_UNLABELLED,
    ),
    "test table with placeholders": (
        "{s}/{k}.png",
        TRAIN | {"test.csv": ("id,label", "{k},-1", "test")},
        TEST_UNLABELLED,
    ),
    "test table with empty labels": (
        "{s}/{k}.png",
        TRAIN | {"test.csv": ("id,label", "{k},", "test")},
        TEST_UNLABELLED,
    ),
    "same names in both splits": (
        "{s}/{k}.jpg",
        make_split_tables("{}Labels.csv", "id,breed", "{k},{c}") | SUBMISSION,
        LABELLED,
    ),
    "same names, one table": ("{s}/{k}.jpg", {"a.tsv": ("", "{k}\t{c}\t{s}")}, LABELLED),
    "same names, no split": (
        "{s}/{k}.jpg",
        {"a.csv": ("id,y", "{k},{c}", "train")},
        TEST_UNLABELLED,
    ),
    "splits in the paths": ("{s}/{n}.jpg", {"a.csv": ("path,label", "{s}/{n}.jpg,{c}")}, LABELLED),
    "one directory": (
        "zip/images/{n}.jpg",
        make_split_tables("zip/{}.csv", "name,kind", "{n}.jpg,{c}"),
        LABELLED,
    ),
    "parts": ("images_part_{t}/{n}.jpg", {"a.csv": ("image_id,dx", "{n},{c}")}, NO_SPLITS),
    "hub": (
        "data/{s}/{k}.jpg",
        make_split_tables(
            "data/{}/metadata.jsonl", "", '{{"file_name": "{k}.jpg", "label": "{c}"}}'
        ),
        LABELLED,
    ),
    "one-hot": (
        "{s}/{k}.jpg",
        make_split_tables(
            "{}/_classes.csv", "filename, Unlabeled, gull, wren", "{k}.jpg, 0, {gull}, {wren}"
        )
        | {"README.roboflow.txt": ("Birds - v1\nIt includes 8 images, 2 classes.", "")},
        LABELLED,
    ),
    "lists": ("{s}/{k}.jpg", make_split_tables("meta/{}.txt", "", "{k}.jpg {c}"), LABELLED),
    "numbered lists of class directories": (
        "{s}/{c}/{k}.jpg",
        make_split_tables("meta/{}.txt", "", "{c}/{k}.jpg {gull}"),
        LABELLED,
    ),
    "class directories and lists": (
        "images/{c}/{n}.jpg",
        make_split_tables("meta/{}.txt", "", "{c}/{n}"),
        LABELLED,
    ),
    "class directories and a split column": (
        "{c}/{n}.jpg",
        {"a.csv": ("id,set", "{n},{s}")},
        LABELLED,
    ),
    "class directories and other columns": (
        "{c}/{n}.jpg",
        {"a.csv": ("file,x,size", "{n}.jpg,{k}.5,1.{k}5"), "all.txt": ("", "{c}/{n}.jpg")},
        NO_SPLITS,
    ),
    "class directories and test labels": (
        TRAIN_CLASS_DIRECTORIES,
        {"test.csv": ("", "{n}.jpg,{c}", "test")},
        LABELLED,
    ),
    "class directories and test boxes": (
        TRAIN_CLASS_DIRECTORIES,
        {"test/test_annotations.txt": ("", "{n}.jpg\t{c}\t1{k}\t{t}\t{gull}5", "test")},
        LABELLED,
    ),
    "captions": (
        "img/{n}.jpg",
        {"a.csv": ("id,kind", "{n},{c}"), "labels/1.txt": ("2 birds\n3 birds", "")},
        NO_SPLITS,
    ),
    "class directories and a submission": (TRAIN_CLASS_DIRECTORIES, SUBMISSION, TEST_UNLABELLED),
    "labels and lists": (
        "img/{n}.jpg",
        {"labels.csv": ("", "{n}.jpg,{c}")} | make_split_tables("splits/{}.txt", "", "{n}.jpg"),
        LABELLED,
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_published_dataset_layouts_are_parsed(tmp_path, layout):
    images, tables, expected = LAYOUTS[layout]
    assert read_labels(tmp_path, create_layout(tmp_path, images, tables)) == expected


@pytest.mark.parametrize(
    ("images", "tables", "message"),
    [
        (
            "{n}.jpg",
            {"a.csv": ("id,genus,sex", "{n},{c},s{t}")},
            "'genus' or 'sex'.*--label-column",
        ),
        ("{n}.jpg", {"a.csv": ("id,a,b,c", "{n},{gull},{wren},{t}")}, "line 2: both 'b' and 'c'"),
        ("{n}.jpg", {"a.csv": ("id,sex,a,b", "{n},s{t},{gull},{wren}")}, "'sex' or 'one-hot'"),
        ("{n}.jpg", {"a.jsonl": ("", '{{"id": {n}, "label": ["a", "b"]}}')}, "line 1: .*a list"),
        ("{n}.jpg", {"a.jsonl": ("{", '{{"id": {n}, "label": "{c}"}}')}, "line 1 is not one JSON"),
        ("{n}.jpg", {"a.csv": ("id,label,note", '{n},{c},"5 cm')}, "line 2: a quote"),
        ("{n}.jpg", {"a.csv": ("id,label,partition", "{n},{c},{t}")}, "split must be"),
        ("{n}.jpg", {"a.csv": ("id,label,a,b", "{n},{c},{s},train")}, "column a and column b"),
        ("{n}.jpg", {"a.csv": ("id,annotator,choice,v", "{n},a{t},,7")}, "no column of labels"),
        ("{n}.jpg", {"a.csv": ("file,text", "{n}.jpg,a bird {n}")}, "no column of labels"),
        ("{n}.jpg", {"a.csv": ("file,label\nTotal,8", "{n}.jpg,{c}")}, "line 2: 'Total' names no"),
        ("{n}.jpg", dict.fromkeys(("a.csv", "b.csv"), ("id,y", "{n},{c}")), "give one as --data"),
        ("{n}.jpg", {f"{s}.csv": ("id,y", "{n},{c}") for s in ("train", "test")}, "listed in"),
        ("{n}.jpg", {"a.csv": ("id,class,species", "{n},c{t},{c}{t}")}, "'class' or 'species'"),
        ("{n}.jpg", {"a.csv": ("id,class,category", "{n},c{t},{c}")}, "'class' or 'category'"),
        (
            "site{t}/{n}.jpg",
            {"a.csv": ("id,species", "{n},{c}")},
            "a.csv and the class directories",
        ),
        ("s{t}/{n}.jpg", {"a.csv": ("id,site,bird", "{n},s{t},{c}")}, "'site' or 'bird'.*outer"),
        ("site{t}/{n}.jpg", {"a.json": ("", '"{n}.jpg": "{c}",')}, "a.json names the images"),
        ("{n}.jpg", {"a.csv": ("id,label\n9,gull|wren", "{n},{c}")}, "line 2: .*a list"),
        ("{n}.jpg", {"a.csv": ("id;label", "{n};{{'choices': ['a', 'b']}}")}, "line 2: .*a list"),
        (
            "{n}.jpg",
            {"a.csv": ("key,camera,file", "m{n},c{t},{n}.jpg"), "b.csv": ("key,bird", "m{n},{c}")},
            "may be in .*b.csv: join the two on column 'key'",
        ),
        ("img/{n}.jpg", {"a.csv": ("id,label", "")}, "no class directories"),
        ("img/{n}.jpg", {"a.csv": ("path,label", "")}, "lists no images"),
        ("img/{n}.jpg", {"metadata.jsonl": ('[{"file_name": "1.jpg"}]', "")}, "not one JSON"),
        ("train/{n}.jpg", {"train.csv": ("id,y", "{n},{c}"), "test.csv": ("id", "{n}")}, "listed"),
        ("{n}.jpg", {"a.csv": ("id,label,train or test", "{n},{c},{t}")}, "split must be"),
        ("part{t}/{k}.jpg", {"a.csv": ("id,label", "{k},{c}")}, "line 2: 0 could be"),
        ("{c}/{n}.jpg", {"a.csv": ("id,label", "{n},x{t}")}, "disagree"),
        ("{c}/{n}.jpg", {"a.csv": ("id,label", "{n},{c}", "test")}, "disagree"),
        (
            "{n}.jpg",
            {"train.csv": ("id,y", "{n},{wren}", "train"), "test.csv": ("id,y", "{n},0", "test")},
            "only the label 0",
        ),
    ],
)
def test_ambiguous_tables_are_rejected(tmp_path, images, tables, message):
    create_layout(tmp_path, images, tables)
    with pytest.raises(UserError, match=message):
        read_image_table(tmp_path)


def test_label_column_resolves_ambiguity_or_is_rejected(tmp_path):
    table = ("id,label,Genus Name,a,b", "{n},x{t},{c},{gull},{wren}")
    numbers = create_layout(tmp_path, "{n}.jpg", {"a.csv": table})
    assert read_labels(tmp_path, numbers, "genus name") == NO_SPLITS
    assert read_image_table(tmp_path, "one-hot").classes == ("a", "b")
    for root in (tmp_path, tmp_path / "a.csv"):
        with pytest.raises(UserError, match=r"no column 'sex'.*'label', 'Genus Name'"):
            read_image_table(root, "sex")


def test_missing_image_is_not_matched_in_another_split(tmp_path):
    create_layout(tmp_path, "{s}/{k}.jpg", TRAIN)
    (tmp_path / "train/2.jpg").unlink()
    image_table = read_image_table(tmp_path)
    assert len(image_table.splits["train"]) == len(image_table.unlabelled) == 4


def test_one_hot_class_can_be_named_train(tmp_path):
    create_layout(tmp_path, "{n}.jpg", {"a.csv": ("id,bus,train", "{n},{gull},{wren}")})
    image_table = read_image_table(tmp_path)
    assert (image_table.classes, list(image_table.splits)) == (("bus", "train"), ["train"])


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(st.sampled_from(["gull", "train", 'a "b"', "x, y; z", "海鸥", "7", ""]), max_size=6),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.permutations(range(3)),
)
def test_all_rows_are_parsed_for_any_delimiter_and_encoding(
    tmp_path_factory, labels, delimiter, encoding, order
):
    path = tmp_path_factory.mktemp("images") / "labels.txt"
    labels = ["wren", *labels]
    rows = [("File", "Class", "Note"), *((f"{n}.jpg", c, '5"\n,') for n, c in enumerate(labels))]
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(
            [row[column] for column in order] for row in rows
        )
    image_table = read_image_table(path)
    actual = {row.name: row.label or "" for row in image_table.rows}
    assert {Path(image).name: name for image, name in actual.items()} == {
        name: label for name, label, _ in rows[1:]
    }


def test_data_check_reports_columns_and_group_leak(tmp_path, capsys):
    table = ("photo,genus,sex,set,group", "{n}.png,{c},s{k},{s},nest {c}")
    for path in create_layout(tmp_path, "{n}.png", {"a.csv": table}):
        write_image(Path(path))
    assert all(row.group == f"nest {row.label}" for row in read_image_table(tmp_path, "genus").rows)
    assert main(["data", "check", str(tmp_path), "--label-column", "genus"]) == 1
    report = capsys.readouterr().out
    assert "labels in column 'genus', splits in column 'set', groups in column 'group'" in report
    assert f"nest wren: {tmp_path}/3.png in train, {tmp_path}/7.png in test" in report


def write_coco(path, names, extra=()):
    pairs = [*((n, n % 2) for n in names for _box in range(2)), *extra]
    content = {
        "images": [
            {"id": n, "file_name": name, "seq_id": f"s{n // 3}"} for n, name in names.items()
        ],
        "annotations": [{"image_id": n, "category_id": label} for n, label in pairs],
        "categories": [{"id": 0, "name": "gull"}, {"id": 1, "name": "wren"}],
    }
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


@pytest.mark.parametrize("name", ["annotations/instances_{}2017.json", "{}2017/_coco.json"])
def test_coco_files_for_each_split(tmp_path, name):
    numbers = create_layout(tmp_path, "{s}2017/{n}.jpg", {})
    for split in ("train", "test"):
        write_coco(
            tmp_path / name.format(split), {n: f"{n}.jpg" for n, _, s in IMAGES if s == split}
        )
    assert read_labels(tmp_path, numbers) == LABELLED


def test_coco_beside_camera_site_directories(tmp_path):
    numbers = create_layout(tmp_path, "images/site{t}/{n}.jpg", {})
    path = tmp_path / "labels.json"
    names = {image[0]: fill_pattern("site{t}/{n}.jpg", *image) for image in IMAGES}
    write_coco(path, names)
    assert read_labels(path, numbers) == NO_SPLITS
    assert {row.group for row in read_image_table(path).rows} == {"s0", "s1", "s2"}
    assert read_image_table(tmp_path, "outer").classes == ("site0", "site1")
    with pytest.raises(UserError, match=r"labels\.json and the class directories"):
        read_image_table(tmp_path)
    write_coco(path, names, extra=[(3, 0)])
    with pytest.raises(UserError, match=r"image 3: .* one class"):
        read_image_table(path)


@pytest.mark.parametrize(
    "url",
    [
        "/data/local-files/?d=shots/img/a%20{n}.jpg",
        "http://localhost:8080/data/local-files/?d=img%5Ca%20{n}.jpg",
        "/data/upload/3/0f3a9c1{n}-a%20{n}.jpg",
        "s3://bucket/img/a%20{n}.jpg",
        "https://example.org/img/a%20{n}.jpg?expires=1",
    ],
)
def test_label_studio_urls_resolve_to_local_files(tmp_path, url):
    table = (
        "annotation_id,annotator,choice,id,image,lead_time",
        f"{{n}},1,{{c}},5{{n}},{url},1.{{n}}",
    )
    numbers = create_layout(tmp_path, "img/a {n}.jpg", {"export.csv": table})
    assert (
        read_labels(tmp_path, numbers) == read_labels(tmp_path / "export.csv", numbers) == NO_SPLITS
    )


def test_masks_with_image_names_raise_ambiguity_error(tmp_path):
    create_layout(tmp_path, "annotations/trimaps/x{n}.png", {})
    create_layout(
        tmp_path, "images/x{n}.jpg", {"annotations/trainval.txt": ("", "x{n} {wren} {t}")}
    )
    with pytest.raises(UserError, match=r"x1 could be .*trimaps/x1.png or .*images/x1.jpg"):
        read_image_table(tmp_path / "annotations/trainval.txt", "2")


def test_predictions_are_labels_only_when_given_with_a_label_column(tmp_path):
    table = ("path,class_1,probability_1,error,unfamiliar,Label", "img/{n}.jpg,{s},0.9,,false,{c}")
    numbers = create_layout(tmp_path, "img/{n}.jpg", {"out.csv": table})
    assert read_labels(tmp_path / "out.csv", numbers) == NO_SPLITS
    with pytest.raises(UserError, match="no class directories"):
        read_image_table(tmp_path)


TABLE = 'path,label\nimages/a 1.jpg,"Gull, young"\nimages/b.jpg,海鸥\n'


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        TABLE.partition("\n")[2],
        TABLE.replace("/", "\\") + "\n,\n",
        "Class;Notes;File Name\nGull, young;;images/a 1.jpg\n 海鸥 ;x;images/b.jpg",
    ],
    ids=["clean", "BOM and CRLF", "no header", "backslashes and blank rows", "semicolons"],
)
def test_csv_dialects_are_parsed(tmp_path, text):
    (tmp_path / "labels.csv").write_bytes(text.encode())
    for data_root in (tmp_path / "labels.csv", tmp_path):
        image_table = read_image_table(data_root)
        assert image_table.classes == ("Gull, young", "海鸥")
        assert [(row.name, row.label) for row in image_table.splits["train"]] == [
            (f"{tmp_path}/images/a 1.jpg", "Gull, young"),
            (f"{tmp_path}/images/b.jpg", "海鸥"),
        ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TABLE.encode("gbk"), "not UTF-8"),
        (TABLE.replace('"', "").encode(), "line 2: more than 2 values"),
        (b"path,label\na.jpg,\n", "line 2: the label is empty"),
        (b"path,label\na.jpg,x\na.jpg,y\n", "line 3: a.jpg is listed above"),
        (b"path,label\na.jpg,Gull\nb.jpg,gull\n", "differ only in case"),
        (b"path,label\na.jpg,gull.\nb.jpg,gull\n", "a full stop"),
        (TABLE.encode("utf-16-le"), "not UTF-8|CSV in UTF-8"),
        (b'path,label,note\na.jpg,x,"5 cm\nb,y,\n', "line 2: a quote"),
        (b"path,label,split\na.jpg,x,dev\n", "split must be"),
        (b"path,label\na.jpg,x\nb.jpg,x\x1b[0m\n", "line 3: .* control character"),
        (b"id,kind\n1,x\n", "no path and label columns"),
    ],
)
def test_malformed_csv_raises_specific_error(tmp_path, content, message):
    (tmp_path / "labels.csv").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_image_table(tmp_path / "labels.csv")
