import io
import shutil
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from jaxtrain.data.sources import limits
from jaxtrain.errors import UserError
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
    for split in ("train", "test"):
        written(tmp_path, f"set/{split}/cat/1.png", grey(0))
    with pytest.raises(UserError, match="splits, not classes"):
        opened(tmp_path / "set")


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
