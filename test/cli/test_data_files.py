"""Data files as people save them give the same samples, or a message that names the cause."""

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
    assert torch.equal(read(folder), WANT)
    assert torch.equal(read(folder, "--max-samples", "1"), WANT[:1])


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
