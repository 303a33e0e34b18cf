import io
import shutil
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from jaxtrain.config.schema import DataConfig
from jaxtrain.data.encoders.encoder import ModelNeeds
from jaxtrain.data.sources import limits, open_source
from jaxtrain.errors import UserError
from tests.data.encoders.helpers import prepared
from tests.data.sources.reading import column, opened, written

pytestmark = pytest.mark.core


def encoded(image, format="PNG", **settings):
    content = io.BytesIO()
    image.save(content, format, **settings)
    return content.getvalue()


def grey(level):
    return encoded(Image.new("L", (4, 4), level))


def levels(source, name="image"):
    return [image.getpixel((0, 0)) for image in column(source, name, "images")]


@pytest.fixture
def pets(tmp_path):
    for name, level in [("cat/1.png", 10), ("dog/2.PNG", 20), ("dog/more/3.png", 30)]:
        written(tmp_path, f"all/pets/{name}", grey(level))
    for junk in (".ipynb_checkpoints/1.png", ".DS_Store", "__MACOSX/cat/1.png", "cat/._1.png"):
        written(tmp_path, f"all/pets/{junk}", b"junk")
    written(tmp_path, "all/pets/LICENSE.txt", "Free")
    return tmp_path / "all/pets"


def test_a_folder_per_class_and_its_zips(tmp_path, pets):
    zips = [shutil.make_archive(tmp_path / f.name, "zip", f) for f in (pets, pets.parent)]
    sources = [opened(location) for location in (pets, f"{pets}/**/*.[pP]*", *zips)]
    for source in sources[:1] + sources[2:]:
        assert column(source, "label") == ["cat", "dog", "dog"]
        assert levels(source) == [10, 20, 30]
        assert source.fingerprint == sources[0].fingerprint
    assert column(sources[1], "label") == ["cat", "dog", "dog"]
    (pets / "dog/2.PNG").rename(pets / "cat/2.PNG")
    assert opened(pets).fingerprint != sources[0].fingerprint


def test_unlabelled_images(pets):
    for location in (pets / "cat", pets / "cat/1.png", pets / "cat/*.png"):
        assert list(opened(location).columns) == ["image", "path"]
        assert column(opened(location), "path") == [str(pets / "cat/1.png")]


def test_folders_that_are_not_classes(tmp_path, pets):
    written(pets, "loose.png", grey(0))
    with pytest.raises(UserError, match=r"loose\.png.*no label"):
        opened(pets)


@pytest.mark.parametrize(
    "folders",
    [
        ["test", "train"],
        ["test1", "train"],
        ["test_set", "training_set"],
        ["seg_pred", "seg_test", "seg_train"],
        ["TrainData", "ValidationData"],
    ],
)
def test_folders_of_splits_are_not_classes(tmp_path, folders):
    for folder in folders:
        written(tmp_path, f"set/{folder}/cat/1.png", grey(0))
    with pytest.raises(UserError, match=r"splits, not classes.*such as .*[tT]rain"):
        opened(tmp_path / "set")


@pytest.mark.parametrize(
    "folders",
    [["bullet_train", "test_tube"], ["invalid", "valid"], ["car", "train"], ["train1", "train2"]],
)
def test_a_class_may_have_a_splits_word_in_its_name(tmp_path, folders):
    for folder in folders:
        written(tmp_path, f"set/{folder}/1.png", grey(0))
    assert column(opened(tmp_path / "set"), "label") == folders


def test_a_second_copy_of_the_classes_is_not_a_class(tmp_path):
    for folder in ("no", "yes", "scans/no", "scans/yes"):
        written(tmp_path, f"set/{folder}/1.png", grey(0))
    shutil.make_archive(tmp_path / "all", "zip", tmp_path, "set")
    for name, place in {"set": "set", "se*": "set", "all.zip": "all.zip/set"}.items():
        with pytest.raises(UserError, match=f"{tmp_path}/{place}/scans holds no, yes again"):
            opened(tmp_path / name)
        assert column(opened(tmp_path / place / "scans"), "label") == ["no", "yes"]


def test_classes_that_hold_the_same_folders_are_said(tmp_path, caplog):
    for folder in ("ill/images", "ill/masks", "well/images", "well/masks"):
        written(tmp_path, f"set/{folder}/1.png", grey(0))
    assert column(opened(tmp_path / "set/*/images"), "label") == ["ill", "well"]
    assert not caplog.records
    assert column(opened(tmp_path / "set"), "label") == ["ill", "ill", "well", "well"]
    assert "images, masks" in caplog.text and f"{tmp_path}/set/*/images" in caplog.text


def test_a_zip_writes_nothing(tmp_path):
    with zipfile.ZipFile(written(tmp_path, "in/a.zip", b""), "w") as archive:
        archive.writestr("../escaped.png", grey(1))
        archive.writestr("fine.png", grey(2))
    assert levels(opened(tmp_path / "in/a.zip")) == [2]
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a.zip", "in"]


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "LA", "CMYK", "I;16", "RGB"])
def test_every_mode_has_the_same_range(tmp_path, mode):
    image = Image.new("L", (8, 8), 102).convert(mode)
    if mode == "I;16":
        image = Image.fromarray(np.full((8, 8), 102 * 257, np.uint16))
    path = written(tmp_path, "a.JPG", encoded(image, "JPEG" if mode == "CMYK" else "PNG"))
    (read,) = column(opened(path), "image", "images")
    assert read.mode in ("L", "RGB")
    np.testing.assert_allclose(np.asarray(read, float), 102, atol=1)


def test_exif_orientation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = written(tmp_path, "a.jpg", encoded(Image.new("RGB", (40, 20)), "JPEG", exif=exif))
    assert next(opened(path).chunks(["image"])).image("image", 0).size == (20, 40)


def test_bad_images_are_named(tmp_path, monkeypatch):
    whole = encoded(Image.effect_noise((64, 64), 50), "JPEG")
    for content in (b"", whole[:-500], b"<html>"):
        with pytest.raises(UserError, match=r"bad\.jpg: the image"):
            levels(opened(written(tmp_path, "bad.jpg", content)))
    monkeypatch.setattr(limits, "IMAGE_PIXELS", 1000)
    with pytest.raises(UserError, match="limit of 1,000 pixels"):
        levels(opened(written(tmp_path, "big.jpg", whole)))


def test_a_table_of_paths(pets):
    table = written(pets, "a.csv", "file,label\ndog\\2.PNG,x\ncat/1.png,y\n")
    source = opened(table)
    assert source.columns == {"file": "image", "label": "text"}
    assert levels(source, "file") == [20, 10]
    before = source.fingerprint
    written(pets, "cat/1.png", grey(11))
    assert opened(table).fingerprint != before
    (pets / "cat/1.png").unlink()
    with pytest.raises(UserError, match=r"line 3: there is no image 'cat/1\.png'"):
        levels(opened(table), "file")


def test_tables_of_ids(tmp_path):
    for split, base in (("train", 10), ("test", 20)):
        for index in range(3):
            written(tmp_path, f"{split}_images/{index}.png", grey(base + index))
        table = written(tmp_path, f"{split}.csv", "label,id\n0,2\n1,0\n1,1\n")
        source = opened(table, images=str(tmp_path / "train_images"))
        assert source.columns == {"label": "number", "id": "image"}
        assert levels(source, "id") == [base + 2, base, base + 1]


@pytest.fixture
def competition(tmp_path, monkeypatch):
    """Its training and test pictures are numbered alike, but for `t.png`."""
    monkeypatch.chdir(tmp_path)
    for split, base in (("train", 10), ("test", 20)):
        for index in range(3):
            written(tmp_path, f"{split}_images/{index}.png", grey(base + index))
    written(tmp_path, "test_images/t.png", grey(30))


@pytest.mark.parametrize("ids", [[2, 0], ["2.png", "0.png"], ["train_images/2.png"]])
@pytest.mark.parametrize("key", ["data.train", "data.validation"])
def test_a_frame_names_pictures_as_its_file_does(competition, ids, key):
    frame = pytest.importorskip("pandas").DataFrame({"label": 1, "id": ids})
    source = opened(frame, key, images="train_images")
    assert source.columns == {"label": "number", "id": "image"}
    assert levels(source, "id") == [12, 10][: len(ids)]


def test_a_frame_to_predict_on_never_names_the_training_pictures_by_chance(competition):
    def found(*ids):
        return levels(opened({"id": list(ids)}, "data", images="train_images"), "id")

    assert found("t") == [30]
    assert found("test_images/0.png", "train_images/0.png") == [20, 10]
    with pytest.raises(UserError, match=r"both in train_images and in test_images\. Give whole"):
        found("0.png")


def test_a_list_of_paths(competition, tmp_path, caplog):
    paths = [tmp_path / "train_images/1.png", "test_images/t.png"]
    source = opened((paths, ["a", "b"]))
    assert (source.columns["image"], levels(source)) == ("image", [11, 30])
    before = source.fingerprint
    written(tmp_path, "test_images/t.png", grey(31))
    assert opened((paths, ["a", "b"])).fingerprint != before
    assert opened(["1.png"]).columns == {"image": "text"}
    assert "not in the working folder" in caplog.text and "Set data.images" in caplog.text
    with pytest.raises(UserError, match=r"no column of data\.train names files in test"):
        len(opened(["9.png"], images="test_images"))


def test_a_path_is_only_a_note_beside_arrays_and_in_a_run_of_format_1(competition):
    paths = {"path": ["train_images/0.png", "train_images/1.png"]}
    assert opened(paths | {"x": np.ones((2, 3))}).columns == {"path": "text", "x": "array"}
    assert opened(paths).in_format_1().columns == {"path": "text"}


def test_pictures_within_parquet(tmp_path):
    pq.write_table(pa.table({"image": [{"bytes": grey(7), "path": "a"}]}), tmp_path / "a.parquet")
    source = opened(tmp_path / "a.parquet")
    assert (source.columns, levels(source)) == ({"image": "image"}, [7])


@pytest.mark.parametrize("trained_in", [".", "gone"])
@pytest.mark.parametrize("name", ["test.csv", "sample_submission.csv", "sampleSubmission.csv"])
def test_test_ids_never_name_the_training_pictures(tmp_path, name, trained_in):
    written(tmp_path, "train/0.png", grey(10))
    written(tmp_path, "test/0.png", grey(20))
    table = written(tmp_path, name, "id,label\n0,a\n")
    assert levels(opened(table, images=str(tmp_path / trained_in / "train")), "id") == [20]


@pytest.mark.parametrize(
    ("table", "given", "own"),
    [
        ("test.csv", "train/images", "test/images"),
        ("test.csv", "Training_Images", "Test_Images"),
        ("val.csv", "train", "valid"),
        ("sample_submission.csv", None, "test"),
        ("testLabels.csv", "test", "test"),
        ("testLabels.csv", None, "test"),
        ("Testing_set.csv", "train", "test"),
    ],
)
def test_each_split_finds_its_own_folder(tmp_path, caplog, table, given, own):
    written(tmp_path, f"{given or 'train'}/0.png", grey(10))
    written(tmp_path, f"{own}/0.png", grey(20))
    table = written(tmp_path, table, "file,label\n0.png,a\n")
    assert levels(opened(table, images=given and str(tmp_path / given)), "file") == [20]
    assert "both in" not in caplog.text


@pytest.mark.parametrize(
    ("table", "ids", "in_doubt"),
    [
        ("test_split.csv", [2, 0], True),
        ("test_split.csv", [2, 7], False),
        ("latest.csv", [0, 1, 2], False),
        ("train_labels.csv", [0, 1, 2], False),
    ],
)
def test_a_share_of_train_keeps_its_pictures(competition, tmp_path, caplog, table, ids, in_doubt):
    written(tmp_path, "train_images/7.png", grey(17))
    table = written(tmp_path, table, "\n".join(["id", *map(str, ids)]))
    assert levels(opened(table, images="train_images"), "id") == [10 + each for each in ids]
    assert ("set data.images to that folder" in caplog.text) == in_doubt


@pytest.mark.parametrize("other", ["photo_count", "image_width", "time"])
def test_a_measure_of_a_picture_is_not_its_id(competition, tmp_path, caplog, other):
    table = written(tmp_path, "train.csv", f"id,{other}\n0,2\n1,0\n2,1\n")
    assert levels(opened(table, images="train_images"), "id") == [10, 11, 12]
    assert not caplog.records


def test_a_folder_that_is_named_and_is_not_trains_is_never_overruled(competition, tmp_path, caplog):
    (tmp_path / "train_images").rename(tmp_path / "cleaned")
    table = written(tmp_path, "test.csv", "id\n0\n1\n2\n")
    assert levels(opened(table, images="cleaned"), "id") == [10, 11, 12]
    assert "set data.images to that folder" in caplog.text
    with pytest.raises(UserError, match="nothing is at typo"):
        len(opened(table, images="typo"))
    caplog.clear()
    whole = written(tmp_path, "test.csv", f"id\n{tmp_path}/cleaned/1.png\n")
    assert levels(opened(whole), "id") == [11] and not caplog.records


@pytest.mark.parametrize(
    ("table", "images", "first", "second", "is_first_read"),
    [
        ("test.csv", "train_images", "train_images", "test", False),
        ("test.csv", "train", "train", "test_images", False),
        ("sample_submission.csv", None, "images", "test_images", False),
        ("train/val.csv", None, "train", "val", True),
        ("train/val.csv", None, "train/images", "val/images", True),
        ("training/test.csv", "training/cleaned", "training/cleaned", "training/test", True),
        ("test.csv", "images", None, "test_images", False),
        ("Testing_set.csv", "gone/train", None, "test", False),
        ("test.csv", "gone/train/images", None, "test/images", False),
    ],
)
def test_which_of_two_folders_is_read(tmp_path, table, images, first, second, is_first_read):
    if images == "images":
        written(tmp_path, "images/other.png", grey(10))
    for index in range(3):
        written(tmp_path, f"{second}/{index}.png", grey(20))
        if first:
            written(tmp_path, f"{first}/{index}.png", grey(10))
    path = written(tmp_path, table, "id\n0.png\n1.png\n2.png\n")
    found = opened(path, images=images and str(tmp_path / images))
    assert levels(found, "id") == [10 if is_first_read else 20] * 3


def test_a_misspelt_folder_of_training_pictures_is_refused(competition, tmp_path):
    with pytest.raises(UserError, match="nothing is at training_images"):
        len(opened(written(tmp_path, "train.csv", "id\n0\n"), images="training_images"))


def test_a_missing_test_picture_is_not_taken_from_train(tmp_path, caplog):
    for index in range(20):
        written(tmp_path, f"train/{index}.png", grey(10))
        written(tmp_path, f"test/{index}.png", grey(20))
    for part in (0, 1):
        written(tmp_path, f"test-{part}.csv", "\n".join(["id", *map(str, range(part, 20, 2))]))
    tables, folder = f"{tmp_path}/test-*.csv", str(tmp_path / "train")
    assert levels(opened(tables, images=folder), "id") == [20] * 20
    (tmp_path / "test/7.png").unlink()
    with pytest.raises(UserError, match="there is no image '7'"):
        levels(opened(tables, images=folder), "id")
    for index in range(5):
        (tmp_path / f"test/{index}.png").unlink()
    assert len(opened(tables, images=folder)) == 20 and "names images both in" in caplog.text


def test_a_run_of_format_1_predicts_on_pictures_in_a_table_that_a_new_run_refuses(
    competition, tmp_path
):
    rows = "".join(f"{n % 3}.png,£5€½±£6,{n % 2}\n" for n in range(30))
    table = written(tmp_path, "train_images/a.csv", f"photo,a,label\n{rows}".encode("cp1252"))
    with pytest.raises(UserError, match=r"data\.encoding"):
        len(opened(table))
    encoder = prepared(ModelNeeds("images", format_version=1), str(table), inputs=["photo"]).encoder
    assert levels(encoder.reading(opened(table)), "photo") == [10, 11, 12] * 10


def test_a_run_of_format_1_continues_on_the_pictures_that_it_had(competition, tmp_path, caplog):
    (tmp_path / "test_images/t.png").unlink()
    table = written(tmp_path, "testLabels.csv", "id,image_id\n0,2\n1,0\n2,1\n")
    assert levels(opened(table, images="train_images").in_format_1(), "id") == [10, 11, 12]
    assert "set data.images to that folder" in caplog.text


@pytest.mark.parametrize(
    ("inputs", "name", "expected"),
    [
        (None, "photo", [12, 10, 11]),
        (["Photo"], "photo", [12, 10, 11]),
        (["id"], "id", [10, 11, 12]),
    ],
)
def test_a_column_that_counts_the_rows_names_no_pictures(
    competition, tmp_path, caplog, inputs, name, expected
):
    table = written(tmp_path, "train.csv", "id,photo\n0,2\n1,0\n2,1\n")
    source = open_source(table, DataConfig(train="a", images="train_images", inputs=inputs))
    assert [n for n, kind in source.columns.items() if kind == "image"] == [name]
    assert levels(source, name) == expected
    assert ("Name the right one in data.inputs" in caplog.text) == (not inputs)


def test_a_folder_in_a_zip_has_its_sister(competition, tmp_path, tmp_path_factory):
    for split in ("train", "test"):
        written(tmp_path, f"{split}.csv", "id\n1\n0\n")
    archive = shutil.make_archive(tmp_path_factory.mktemp("zips") / "all", "zip", tmp_path)
    for split, expected in (("train", [11, 10]), ("test", [21, 20])):
        source = opened(f"{archive}/{split}.csv", images=f"{archive}/train_images")
        assert levels(source, "id") == expected


def test_pictures_to_predict_on_may_lie_anywhere(pets):
    written(pets, "loose.png", grey(40))
    source = opened(pets, "SOURCE")
    assert (list(source.columns), levels(source)) == (["image", "path"], [10, 20, 30, 40])


def test_format_1_reads_the_metadata_of_a_flat_folder_as_a_table(tmp_path):
    for level in (10, 20):
        written(tmp_path, f"{level}.png", grey(level))
    written(tmp_path, "metadata.csv", "file_name,label\n20.png,x\n10.png,y\n")
    source = opened(tmp_path).in_format_1()
    assert (levels(source, "file_name"), column(source, "label")) == ([20, 10], ["x", "y"])


@pytest.mark.parametrize(
    ("metadata", "refusal"),
    [("file_name,label\n1.png,x\n", "no image '1.png'"), ('file_name,label\n"1.png,x\n', "quote")],
)
def test_format_1_goes_by_class_folders_whatever_the_metadata_holds(pets, metadata, refusal):
    written(pets, "metadata.csv", metadata)
    source = opened(pets)
    assert column(source.in_format_1(), "label") == ["cat", "dog", "dog"]
    with pytest.raises(UserError, match=refusal):
        len(source)
