from pathlib import Path

import pytest

from trust_jax.data import text
from trust_jax.data.formats.mot import ordered_rows
from trust_jax.errors import InputError

VALUES = [[1, -1, 1201.5, 21, 30, 40, 0.125], [3, -1, 2.125, 2, 5, 6, 0.75]]
TABLE = "1,-1,1201.5,21,30,40,0.125\n3,-1,2.125,2,5,6,0.75\n"
GERMAN = TABLE.replace(",", ";").replace(".", ",")
HEADER = "frame,id,bb_left,bb_top,bb_width,bb_height,conf\n"


def read(content):
    rows = ordered_rows(*text.parse_number_table(content, Path("det.txt")), 7)
    return [[row.number(column) for column in range(len(row.fields))] for row in rows]


@pytest.mark.parametrize(
    "content",
    [
        "Detections; camera 2, north gate\n\n" + HEADER + TABLE,
        "Exported,2026-03-04,,,,,\n" + TABLE,
        "Camera 2\n" + TABLE.replace(",", " "),
        "sep=,\n" + TABLE,
        "sep=:\n" + TABLE.replace(",", ":"),
        "0,1,2,3,4,5,6\n" + TABLE,
        "".join(f",{line},\n" for line in TABLE.splitlines()),
        GERMAN,
        "Version;1.5\n" + GERMAN,
        GERMAN.replace(";", "\t"),
        GERMAN.replace("1201", "1.201"),
        GERMAN.replace("1201", "1\N{NO-BREAK SPACE}201"),
        TABLE.replace("1201.5", '"1,201.5"'),
        "score,h,w,y,x,frame\n0.125,40,30,21,1201.5,1\n0.75,6,5,2,2.125,3\n",
        "," + HEADER + "".join(f"{n},{line}\n" for n, line in enumerate(TABLE.splitlines())),
    ],
)
def test_a_table_as_people_save_it(content):
    assert read(content) == VALUES


@pytest.mark.parametrize(
    "first",
    [
        "#N/A,-1,1,1,5,5,0.5",
        "frame 1,-1,1,1,5,5,0.5",
        ",-1,1,1,5,5,0.5",
        "#REF!,#REF!,#REF!,#REF!,#REF!,#REF!,#REF!",
        "one,-1,left,top,5,5,high",
        "1;-1;1;1;5;5;0.5",
        "1,-1",
        "x,5,0.5",
        "\0\0\0a",
    ],
)
def test_a_damaged_first_row_is_not_taken_for_a_title(first):
    with pytest.raises(InputError, match=r"line 1\b"):
        read(f"{first}\n{TABLE}")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1;-1;1,234;2;5;6;1", "column 3.*thousands separator.*'1,234'"),
        ("1;-1;1.234;2;5;6;1", "column 3.*thousands separator"),
        ("1;-1;1.5;2;5;6;0,5", "column 3.*decimal mark"),
        ("frame,id,x1,y1,x2,y2,score\n" + TABLE, "line 1: the columns are not MOTChallenge's"),
        ("frame,id,cx,cy,w,h,score\n" + TABLE, "line 1: the columns are not MOTChallenge's"),
        (TABLE + "Total,2", "line 3: found 2 columns"),
        ("Nothing was found.", "found text"),
    ],
)
def test_a_table_in_doubt_is_refused(content, message):
    with pytest.raises(InputError, match=message):
        read(content)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes("Straße\r\n1\r\n".encode(encoding))
    assert text.read_text(tmp_path / "a.txt") == "Straße\n1\n"
