"""Data files as people save them give the same samples, or a message that names the cause."""

import re

import numpy as np
import pytest
import torch
from PIL import Image

from torch_ethosu._api.samples import Input, Signature
from torch_ethosu.scripts.cli.arguments import parse
from torch_ethosu.scripts.cli.loaders.data_files import DataFiles

WANT = torch.tensor([[0.5, -1.25, 3], [1250.5, 0, -2e-3]])
PLAIN = "0.5,-1.25,3\n1250.5,0,-2e-3\n"


def opened(path, *options, shape=(1, 3), dtype=torch.float32):
    arguments = parse(["compile", "model", *options])
    return DataFiles([str(path)], Signature([Input("x", shape, dtype)]), arguments)


def read(path, *options, **wanted):
    return torch.cat([x for (x,) in opened(path, *options, **wanted)])


@pytest.fixture
def table(tmp_path):
    def write(content):
        (path := tmp_path / "my data.CSV").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        return path

    return write


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        PLAIN.upper().replace(",", "\t"),
        PLAIN.replace(",", "   "),
        PLAIN.replace(",", " , ").replace("-", "\N{MINUS SIGN}"),
        PLAIN.replace(",", ";").replace(".", ","),
        "sep=|\n" + PLAIN.replace(",", "|"),
        "Température; run 7\n2024\n\na,b,c\n".encode("cp1252") + PLAIN.encode(),
        "Run 7,,,\n,,,\n# a note\n" + PLAIN.replace("\n", ",\n,,,\n"),
        '"0.5","-1.25","3"\n"1,250.5","0","-0.002"',
        "0,5;-1,25;3\n1.250,5;0;-0,002",
        "0,1,2\n" + PLAIN,
        ",0,1,2\n0,0.5,-1.25,3\n1,1250.5,0,-2e-3",
        "a,b,c,label\ng,g,hPa,\n" + PLAIN.replace("\n", ",1\n"),
        "file,a,b,c\nx.wav,0.5,-1.25,3\ny.wav,1250.5,0,-2e-3",
        "Label,a,b,c\n7,0.5,-1.25,3\n2,1250.5,0,-2e-3",
    ],
)
def test_csv_files(table, content):
    assert torch.equal(read(table(content)), WANT)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no numbers"),
        ("1,,3\n4,5,6\n7,8,9", "line 1, in column 2, the cell is empty"),
        ("1,2,3\n4,n/a,6", "line 2, in column 2, 'n/a' is not a number"),
        ("#DIV/0!,2,3\n4,5,6", "line 1, in column 1, '#DIV/0!' is not a number"),
        ("1,2,3\n4,5,nan", "'nan' is not a number"),
        ("1,2,3\n4,5\n6,7,8", "line 2 has 2 cells, and the other rows have 3"),
        ("1,2,3\n4,5,6\nTotal,7,9", "line 3, in column 1, 'Total' is not a number"),
        ("1,2,3,4\n5,6,7,8", "4 numbers each, and a sample has 3"),
        ("1,234;2;3", "'1,234' could have decimals or thousands"),
        ("0,5;1.25;3", "'1.25' is not a number"),
        (b"PK\x03\x04", "save the sheet as CSV"),
    ],
)
def test_csv_files_that_are_wrong_or_unclear(table, content, message):
    with pytest.raises(ValueError, match=f"my data.CSV: .*{message}"):
        read(table(content))


def test_the_decimal_option_settles_it(table):
    assert read(table("1,234;2;3"), "--decimal", "comma")[0, 0] == pytest.approx(1.234)
    assert read(table("1,234;2;3"), "--decimal", "point")[0, 0] == 1234


@pytest.mark.parametrize(
    "content", ["a,b,label\n1,2,0\n3,4,1", ",a,b\n0,1.5,2\n1,3,4", "Class,a,b\n7,1,2\n2,3,4"]
)
def test_labels_and_row_numbers_are_not_taken_for_features(table, content):
    with pytest.raises(ValueError, match="seems to hold labels or row numbers"):
        read(table(content))


@pytest.mark.filterwarnings("error")
def test_y_beside_x_is_an_axis(table):
    assert torch.equal(read(table("x,y,z\n" + PLAIN)), WANT)
    with pytest.raises(ValueError, match="4 numbers each"):
        read(table("x,y,z,w\n1,2,3,4\n5,6,7,8"))


@pytest.mark.parametrize(
    ("content", "rows", "warning"),
    [
        ("0,1,2\n-52,17,80\n41,-66,9", 3, "line 1 is read as a sample"),
        ("a,b,target\n1,2,3", 1, "column 3 .* seems to hold labels"),
        ("low,high,7\n" + PLAIN, 2, "line 1 holds a number, but is left out"),
        ("walk,1,2,3\nrun,4,5,6", 2, "column 1 is left out, as it holds text such as 'walk'"),
    ],
)
def test_what_is_open_to_doubt_in_a_csv_file_is_said(table, content, rows, warning):
    with pytest.warns(UserWarning, match=warning):
        assert len(read(table(content))) == rows


@pytest.mark.filterwarnings("error")
def test_the_header_option_removes_the_doubt(table):
    path = table("0,1,2\n-52,17,80")
    assert read(path, "--csv-header", "numbers").tolist() == [[-52, 17, 80]]
    assert len(read(path, "--csv-header", "names")) == 2


def test_a_sample_may_take_several_rows(table):
    assert torch.equal(read(table(PLAIN * 2), shape=(1, 2, 3)), torch.stack([WANT, WANT]))


def test_a_column_of_labels_is_kept(table):
    data = opened(table("a,b,c,class\n1,2,3,7\n4,5,6,2"))
    assert len(list(data)) == 2 and data.labels[0].tolist() == [7, 2]


def test_arrays_and_folders(tmp_path):
    np.save(tmp_path / "a.npy", np.asfortranarray(WANT.double()))
    np.savez(tmp_path / "b.npz", features=WANT, labels=[1, 2])
    torch.save((WANT, torch.tensor([1, 2])), tmp_path / "c.pt")
    torch.save([(x[None],) for x in WANT], tmp_path / "d.pth")
    for path in tmp_path.iterdir():
        assert torch.equal(read(path), WANT)

    (folder := tmp_path / "folder").mkdir()
    np.save(folder / "10.npy", WANT[1])
    torch.save(WANT[:1], folder / "9.pt")
    for other in ("._9.pt", "README.txt", "labels.csv"):
        (folder / other).write_text("not data")
    with pytest.warns(UserWarning, match=r"2 file.* left out.*: README\.txt$"):
        assert torch.equal(read(folder), WANT)
    (folder / "README.txt").unlink()
    assert torch.equal(read(folder, "--max-samples", "1"), WANT[:1])


def test_linked_folders_are_read_and_broken_links_are_named(tmp_path):
    for name, row in zip(("data/a.npy", "elsewhere/b.npy"), WANT, strict=True):
        (tmp_path / name).parent.mkdir()
        np.save(tmp_path / name, row)
    (tmp_path / "data/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "data")
    (tmp_path / "data/gone.npy").symlink_to(tmp_path / "nothing")
    with pytest.warns(UserWarning, match=r": gone\.npy$"):
        assert torch.equal(read(tmp_path / "data"), WANT)


def test_arrays_that_are_left_out_are_named(tmp_path):
    np.savez(tmp_path / "a.npz", x=WANT, mask=WANT)
    with pytest.warns(UserWarning, match="no input called 'mask'"):
        assert torch.equal(read(tmp_path / "a.npz"), WANT)
    torch.save([(WANT, WANT * 2)], tmp_path / "b.pt")
    with pytest.warns(UserWarning, match="a sample has 2 arrays"):
        assert torch.equal(read(tmp_path / "b.pt"), WANT)


def test_a_changed_byte_in_a_torch_file_is_an_error(tmp_path):
    torch.save(WANT, path := tmp_path / "a.pt")
    content = bytearray(path.read_bytes())
    content[content.index(WANT.numpy().tobytes())] ^= 1
    path.write_bytes(content)
    with pytest.raises(ValueError, match=r"a\.pt is damaged"):
        read(path)


def test_every_page_of_an_image_is_a_sample(tmp_path):
    first, *others = (Image.new("L", (2, 2), grey) for grey in (0, 51, 255))
    first.save(tmp_path / "pages.tiff", save_all=True, append_images=others)
    assert read(tmp_path, shape=(1, 1, 2, 2))[:, 0, 0, 0].tolist() == pytest.approx([0, 0.2, 1])


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparent_images_are_laid_on_white(tmp_path, mode):
    pixels = np.zeros((1, 2, 4), np.uint8)
    pixels[0, 0, 3] = 255
    Image.fromarray(pixels).convert(mode).save(tmp_path / "ink.png")
    with pytest.warns(UserWarning, match="laid on white"):
        assert read(tmp_path, shape=(1, 3, 1, 2))[0, :, 0].tolist() == [[0, 1]] * 3


def test_arrays_that_cannot_be_read(tmp_path):
    path = tmp_path / "a.npy"
    for array, message in [(np.array([{}]), "Python objects"), (np.zeros((0, 3)), "no samples")]:
        np.save(path, array)
        with pytest.raises(ValueError, match=message):
            read(path)
    np.save(path, WANT)
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(ValueError, match=r"a\.npy: it is truncated"):
        read(path)


def test_images_are_cropped_normalised_and_laid_out(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 8, 3), np.uint8)
    Image.fromarray(pixels).convert("RGBA").save(tmp_path / "photo.PNG")
    centre = torch.from_numpy(pixels[None, :, 2:6])
    got = read(tmp_path, "--image-mean", "0.1,0.2,0.3", "--image-std", "2", shape=(1, 3, 4, 4))
    want = (centre / 255 - torch.tensor([0.1, 0.2, 0.3])) / 2
    torch.testing.assert_close(got, want.permute(0, 3, 1, 2))
    assert torch.equal(read(tmp_path, shape=(1, 4, 4, 3), dtype=torch.uint8), centre)
    cropped = read(tmp_path, "--image-size", "4", shape=(1, 2, 2, 3), dtype=torch.uint8)
    assert torch.equal(cropped, centre[:, 1:3, 1:3])

    Image.fromarray(np.full((8, 8), 257 * 51, np.uint16)).save(tmp_path / "photo.PNG")
    torch.testing.assert_close(read(tmp_path, shape=(1, 1, 4, 4)), torch.full((1, 1, 4, 4), 0.2))
    (tmp_path / "broken.jpg").write_text("text")
    with pytest.raises(ValueError, match=r"broken\.jpg: it is not an image"):
        read(tmp_path, shape=(1, 1, 4, 4))


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        (
            "day,a,b,c\nMon,0.5,-1.25,3\nTue,1250.5,0,-2e-3\nTotal,1251,-1.25,2.998",
            "line 4 .*Total",
        ),
        (PLAIN + "# 1,2,3\n", "line 3 is left out, as it is a comment"),
        ("t,a,b,c\n" + PLAIN.replace("\n", ",\n"), r"column 4 \('c'\) is left out"),
        ("time,a,b\n" + PLAIN, r"column 1 \('time'\) seems to hold"),
    ],
)
def test_a_doubtful_row_or_column_is_named(table, content, warning):
    with pytest.warns(UserWarning) as caught:
        assert torch.equal(read(table(content)), WANT)
    assert any(re.search(warning, str(each.message)) for each in caught)


@pytest.mark.filterwarnings("ignore:.*holds text")
def test_an_error_counts_columns_as_the_file_does(table):
    with pytest.raises(ValueError, match="line 2, in column 3, 'n/a'"):
        read(table("x.wav,1,2,3\ny.wav,4,n/a,6"))


def test_named_columns_follow_the_inputs_or_the_first_file(tmp_path):
    (tmp_path / "1.csv").write_text("a,b,c\n0.5,-1.25,3")
    (tmp_path / "2.csv").write_text("c,a,b\n-2e-3,1250.5,0")
    assert torch.equal(read(tmp_path), WANT)
    inputs = Signature([Input(name, (1, 1), torch.float32) for name in "abc"])
    (sample,) = DataFiles([str(tmp_path / "2.csv")], inputs, parse(["compile", "model"]))
    assert torch.equal(torch.cat(list(sample), 1), WANT[1:])


def test_a_file_that_was_saved_to_twice_is_refused(tmp_path):
    with (tmp_path / "x.npy").open("wb") as arrays, (tmp_path / "x.pt").open("wb") as tensors:
        for row in WANT:
            np.save(arrays, row.numpy())
            torch.save(row, tensors)
    for name, message in {"x.npy": "more follows", "x.pt": "several times"}.items():
        with pytest.raises(ValueError, match=message):
            read(tmp_path / name)


def test_no_image_is_taken_for_labels_and_folders_out_of_step_are_named(tmp_path):
    for name in ("left/1", "left/2", "left/labels", "right/2", "right/3", "right/4"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("L", (4, 4)).save(tmp_path / f"{name}.png")
    assert len(read(tmp_path / "left", shape=(1, 1, 4, 4))) == 3
    inputs = Signature([Input(name, (1, 1, 4, 4), torch.float32) for name in "ab"])
    with pytest.warns(UserWarning, match=r"2\.png goes with .*3\.png"):
        DataFiles(
            [str(tmp_path / "left"), str(tmp_path / "right")], inputs, parse(["compile", "m"])
        )
