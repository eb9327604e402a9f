import pytest

from trust_jax import InputError
from trust_jax.data.class_names import check_names, read_class_names

NAMES = ("car", "Fußgänger", "bow (weapon)", "7 up: can")


def read(tmp_path, content, name="classes.txt"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_class_names(tmp_path / name)


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(NAMES),
        "\N{BYTE ORDER MARK}" + "\r\n".join(NAMES) + "\r\n\r\n",
        "\r\n".join(NAMES).encode("utf-16"),
        "\n".join(NAMES).replace("ä", "a\N{COMBINING DIAERESIS}"),
        "# My classes\n" + "".join(f"  {name}\t\n\n" for name in NAMES),
        "".join(f'"{name}";;\n' for name in NAMES) + ";;\n",
        "".join(f"  - {name}\n" for name in NAMES),
        "sep=;\n" + "\n".join(NAMES).replace(" ", "\N{NO-BREAK SPACE}"),
        '["car", "Fußgänger", "bow (weapon)", "7 up: can"]',
        '{"categories": [' + ",".join(f'{{"id": 1, "name": "{name}"}}' for name in NAMES) + "]}",
    ],
)
def test_a_list_as_people_save_it(tmp_path, content):
    assert read(tmp_path, content) == NAMES


def test_quotes_settle_what_would_be_in_doubt(tmp_path):
    assert read(tmp_path, '"label"\n"tench, ""fish"""') == ("label", 'tench, "fish"')


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "names 0 classes"),
        ("car\n1,person", "line 2: expected one name"),
        ("car,person", "line 1: expected one name"),
        ("car  # and vans\ndog", "line 1: expected one name"),
        ("car\0dog", "line 1: expected one name"),
        ("Class name\ncar", "looks like a heading"),
        ("Farm survey\n\ncow\nsheep", "looks like a heading"),
        ("0: car\n1: person", "numbers its lines"),
        ("Fußgänger".encode("cp1252"), "not UTF-8"),
        ('{"names": ["car"]}', "'categories' is missing"),
        ("[1, 2]", "list of classes"),
        ("a\n" * 50_001, "50,001 classes"),
        ("a" * 5000, "over 4096 characters"),
    ],
    ids=range(13),
)
def test_other_files_are_refused_with_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


def test_a_full_stop_inside_a_name_does_not_make_it_a_prompt():
    for name in "St. Bernard", "a cat.", "U.S. flag", "No. 5 bus":
        check_names([name])
    with pytest.raises(InputError, match="several classes"):
        check_names(["car . dog ."])
