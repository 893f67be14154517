"""The schema, and no number in our code, says where a field lies."""

import pytest
from executorch.exir._serialize._flatbuffer import _flatc_compile

from torch_ethosu._support.versions import VersionError
from torch_ethosu.runtime.flatbuffer import Schema, executorch_schema

SOURCE = """
namespace test;
file_identifier "TEST";
enum Colour : short { RED = -1, GREEN, BLUE = 7 }  // GREEN is 0
table Leaf { weight: float = 0.5; }
table Empty {}
union Node { Empty, Leaf }
table Root {
  name: string (id: 6);
  colour: test.Colour = BLUE (id: 0);
  node: Node (id: 2);
  is_set: bool = true (id: 3);
  sizes: [ulong] (id: 4);
  data: [ubyte] (id: 5, force_align: 32);
  leaves: [Leaf] (id: 7);
}
root_type Root;
"""


def fields(root):
    plain = [root[name] for name in ("name", "colour", "is_set", "sizes", "data")]
    return [*plain, root["node"].name, [leaf["weight"] for leaf in root["leaves"]]]


def test_reads_what_flatc_writes(tmp_path):
    (tmp_path / "test.fbs").write_text(SOURCE)
    (tmp_path / "test.json").write_text(
        '{"name": "n", "node_type": "Leaf", "node": {}, "sizes": [1, 9223372036854775808],'
        '"data": [1, 2], "leaves": [{"weight": 0}, {}]}'
    )
    _flatc_compile(str(tmp_path), str(tmp_path / "test.fbs"), str(tmp_path / "test.json"))
    root = Schema(SOURCE).read((tmp_path / "test.bin").read_bytes())
    assert fields(root) == ["n", "BLUE", True, [1, 2**63], b"\1\2", "Leaf", [0, 0.5]]


def test_reads_what_it_writes():
    values = {"name": "n", "colour": "GREEN", "is_set": False, "sizes": [3], "data": b"aligned"}
    data = Schema(SOURCE).write(values | {"node": ("Empty", {}), "leaves": [{"weight": 2}, {}]})
    assert fields(Schema(SOURCE).read(data)) == [*values.values(), "Empty", [2, 0.5]]
    assert data.index(b"aligned") % 32 == 0


def test_a_field_or_schema_that_has_gone_names_the_versions():
    root = Schema(SOURCE).read(Schema(SOURCE).write({}))
    with pytest.raises(VersionError, match=r"executorch 1\.\d.*has no Root\.gone"):
        root["gone"]
    with pytest.raises(VersionError, match=r"executorch 1\.\d.*gone\.fbs"):
        executorch_schema("schema/gone.fbs")
